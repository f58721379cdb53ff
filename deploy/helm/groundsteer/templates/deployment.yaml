{{- if and (or .Values.profiles.files .Values.profiles.watch) (not .Values.profiles.volume) }}
{{- fail "profiles.files and profiles.watch need profiles.volume" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.strategy }}
  strategy: {{ toJson .Values.strategy }}
  {{- else if .Values.gpu.count }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "groundsteer.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "groundsteer.selector" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      {{- include "groundsteer.pod" . | nindent 6 }}
        {{- with .Values.profiles.volume }}
        - {{ merge (dict "name" "profiles") . | toJson }}
        {{- end }}
      containers:
        - name: server
          command: [groundsteer, serve]
          args:
            {{- with .Values.model }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout={{ int .Values.drainSeconds }}
            {{- range .Values.profiles.files }}
            - {{ printf "--profile=/profiles/%s" . | quote }}
            {{- end }}
            {{- range .Values.profiles.hub }}
            - {{ printf "--profile=%s" . | quote }}
            {{- end }}
            {{- if .Values.profiles.watch }}
            - --profile-dir=/profiles
            {{- range .Values.profiles.reserveLayers }}
            - --profile-layers={{ . }}
            {{- end }}
            {{- end }}
            {{- with .Values.steering }}
            {{- if not (kindIs "invalid" .default) }}
            - {{ printf "--default-steering=%s" (toJson .default) | quote }}
            {{- end }}
            {{- if not (kindIs "invalid" .share) }}
            - --steer-share={{ .share }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 10 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Lets the Service drop this pod before the server stops accepting requests.
            preStop:
              exec: {command: [sleep, "10"]}
          {{- include "groundsteer.container" . | nindent 10 }}
            {{- if .Values.profiles.volume }}
            - {name: profiles, mountPath: /profiles, readOnly: true}
            {{- end }}
