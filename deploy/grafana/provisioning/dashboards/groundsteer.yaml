apiVersion: 1
providers:
  - name: groundsteer
    type: file
    options:
      path: /etc/dashboards
