# Enables every optional resource of the chart, for a 7B model with one GPU per replica.
model: Qwen/Qwen2.5-VL-7B-Instruct
apiKey: {existingSecret: groundsteer}
extraArgs: [--max-model-len, "16384"]
resources:
  requests: {cpu: "6", memory: 32Gi}
cache: {existingClaim: model-cache}
profiles:
  volume: {persistentVolumeClaim: {claimName: profiles}}
  files: [qwen.safetensors]
autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 6}
networkPolicy:
  from:
    - podSelector: {}
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
monitoring:
  serviceMonitor: true
  rules: true
  dashboard: true
  labels: {release: kube-prometheus-stack}
# The server restarts until this Job has fitted its profile on COCO.
calibration:
  enabled: true
  output: {persistentVolumeClaim: {claimName: profiles}}
  file: qwen.safetensors
