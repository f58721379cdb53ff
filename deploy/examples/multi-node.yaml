# One model over two nodes of eight GPUs, on vLLM's multi-node executor. Pod 0 serves the API.
# Traffic between ranks is unauthenticated, so the NetworkPolicy opens only port 8000 to other pods.
# The profile is too large for a ConfigMap: store it on a PersistentVolumeClaim named `profiles`
# that both nodes can mount.
apiVersion: v1
kind: Service
metadata: {name: groundsteer-ranks}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: groundsteer-ranks}
---
apiVersion: v1
kind: Service
metadata: {name: groundsteer}
spec:
  selector: {statefulset.kubernetes.io/pod-name: groundsteer-0}
  ports:
    - {name: http, port: 8000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: groundsteer-ranks}
spec:
  podSelector: {matchLabels: {app: groundsteer-ranks}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: groundsteer-ranks}}}]
    - from: [{podSelector: {}}]
      ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: groundsteer}
spec:
  serviceName: groundsteer-ranks
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: groundsteer-ranks}}
  template:
    metadata: {labels: {app: groundsteer-ranks}}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: server
          image: groundsteer:0.4.0
          command: [sh, -c]
          args:
            - >
              rank=${POD##*-}; role=--headless; [ "$rank" = 0 ] && role=--host=0.0.0.0;
              exec groundsteer serve Qwen/Qwen2.5-VL-72B-Instruct --profile /profiles/profile.safetensors
              --tensor-parallel-size 8 --pipeline-parallel-size 2
              --nnodes 2 --node-rank "$rank" --master-addr groundsteer-0.groundsteer-ranks "$role"
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: groundsteer, key: api-key}}}
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts:
            - {name: profiles, mountPath: /profiles, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: profiles, persistentVolumeClaim: {claimName: profiles, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
