apiVersion: v1
kind: Service
metadata:
  {{- include "groundsteer.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "groundsteer.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
