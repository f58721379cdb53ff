{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "groundsteer.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $own := printf "job=%q, namespace=%q" (include "groundsteer.name" .) .Release.Namespace }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"groundsteer\"" $own | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  groundsteer.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
