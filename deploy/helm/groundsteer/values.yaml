image:
  # Build the Dockerfile and push it to your registry.
  repository: groundsteer
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Empty: the first profile's model, or else the default model.
model: ""
# Any flag of `groundsteer serve` or `vllm serve`.
extraArgs: []
env: []

apiKey:
  # Required, unless `disabled` is true.
  existingSecret: ""
  key: api-key
  disabled: false

profiles:
  # Any volume source, mounted at /profiles, such as {persistentVolumeClaim: {claimName: my-profiles}}.
  # A ConfigMap holds at most 1 MiB, which is too little for a large model's profile.
  volume: {}
  # Files in that volume. The first is the default. With none, the shipped profile is used.
  files: []
  # Hugging Face repositories, as OWNER/REPO[/FILE].
  hub: []
  # Serve every profile in the volume, and reload changed files without a restart.
  watch: false
  # With `watch`: extra layers to allocate steering buffers for, or [all].
  reserveLayers: []

# Applies to requests without a `steering` field.
steering:
  # A value of that field: true, false or an object.
  default: null
  # The fraction of these requests to steer. The rest run unsteered, with gates evaluated for metrics.
  share: 1

cache:
  # Keeps weights and compiled graphs across pods; ReadWriteMany for several replicas.
  # Empty: each pod downloads the weights.
  existingClaim: ""

gpu:
  count: 1  # 0 runs on the CPU; above 1, also pass --tensor-parallel-size
  resource: nvidia.com/gpu
resources:
  requests: {cpu: "2", memory: 8Gi}
sharedMemory: 4Gi
nodeSelector: {}
tolerations: []
affinity: {}

# Timeouts for startup (download, compilation and self-test), and for running requests at shutdown.
startupSeconds: 1800
drainSeconds: 120

replicas: 1
# Empty: with GPUs, an old pod stops before its successor starts, so an upgrade needs no spare GPU.
strategy: {}
autoscaling:
  # Needs a custom-metrics adapter that serves `metric` for pods.
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  metric: vllm:num_requests_waiting
  waitingPerReplica: 8
disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Allowed ingress peers. Add your ingress controller's and Prometheus's namespaces.
  from:
    - podSelector: {}
  # DNS and public addresses are always reachable.
  extraEgress: []

monitoring:
  # The first two need the Prometheus Operator; the third, Grafana's dashboard sidecar.
  serviceMonitor: false
  rules: false
  dashboard: false
  labels: {}

calibration:
  enabled: false
  # Volume sources, mounted at /photos and /output. `photos` is optional: add [--images, /photos] to `args`.
  photos: {}
  output: {}
  file: profile.safetensors
  # Flags of `groundsteer calibrate`. The dataset is downloaded into the cache volume.
  args: [--dataset, coco]
