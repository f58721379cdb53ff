# The server on a CPU, with Prometheus and Grafana. For a GPU, add `-f compose.gpu.yaml`.
name: groundsteer

services:
  groundsteer:
    build: ..
    image: groundsteer:0.4.0
    # If GROUNDSTEER_PROFILES is set, the server watches that directory for profiles.
    command: ${GROUNDSTEER_ARGS:-} ${GROUNDSTEER_PROFILES:+--profile-dir=/profiles}
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - cache:/cache
      - ${GROUNDSTEER_PROFILES:-../calibration_artifacts/profiles}:/profiles:ro
    shm_size: 4gb
    init: true
    stop_grace_period: 150s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/groundsteer/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anonymous read-only access on loopback. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/dashboard.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./helm/groundsteer/files/dashboard.json:/etc/dashboards/dashboard.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
