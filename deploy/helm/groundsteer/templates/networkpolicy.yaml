{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "groundsteer.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* An empty `from` allows all peers in Kubernetes, so an empty list omits the rule. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - from: {{ toJson . }}
      ports:
        - {port: 8000, protocol: TCP}
  {{- end }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16, 100.64.0.0/10]
        - ipBlock: {cidr: "2000::/3"}
      ports:
        - {port: 443, protocol: TCP}
        - {port: 80, protocol: TCP}
    {{- range .Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
