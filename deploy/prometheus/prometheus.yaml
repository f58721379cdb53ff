global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: groundsteer
    static_configs:
      - targets: ["groundsteer:8000"]
