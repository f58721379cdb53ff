{{- define "groundsteer.name" -}}
{{- if contains .Chart.Name .Release.Name }}{{ .Release.Name | trunc 44 | trimSuffix "-" }}
{{- else }}{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 44 | trimSuffix "-" }}{{ end }}
{{- end }}

{{- define "groundsteer.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "groundsteer.metadata" -}}
name: {{ include "groundsteer.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "groundsteer.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The pod spec shared by the server and the calibration Job. Ends in `volumes`, which the caller can extend. */}}
{{- define "groundsteer.pod" -}}
automountServiceAccountToken: false
# A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}}
  - name: cache
    {{- with .Values.cache.existingClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
{{- end }}

{{/* The shared container spec. Ends in `volumeMounts`, which the caller can extend. */}}
{{- define "groundsteer.container" -}}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource .Values.gpu.count)) }}
{{- end -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson $resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  {{- if not .Values.apiKey.disabled }}
  - name: VLLM_API_KEY
    valueFrom:
      secretKeyRef:
        name: {{ required "Set apiKey.existingSecret to a Secret that holds the API key, or apiKey.disabled=true" .Values.apiKey.existingSecret | quote }}
        key: {{ quote .Values.apiKey.key }}
  {{- end }}
  {{- if not .Values.gpu.count }}
  # On a GPU node, the image would otherwise see devices that the pod did not ask for.
  - {name: CUDA_VISIBLE_DEVICES, value: ""}
  {{- end }}
  - {name: VLLM_NO_USAGE_STATS, value: "1"}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /cache}
{{- end }}
