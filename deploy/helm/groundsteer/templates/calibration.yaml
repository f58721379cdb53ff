{{- if .Values.calibration.enabled }}
{{- if not (and .Values.model .Values.calibration.output) }}
{{- fail "calibration needs model and calibration.output" }}
{{- end }}
{{- if and .Values.calibration.photos (not (contains "/photos" (join " " .Values.calibration.args))) }}
{{- fail "calibration.photos is set, but calibration.args does not read /photos; add [--images, /photos] or [--coco, /photos]" }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod template is immutable, so the name includes a hash of the values.
  name: {{ include "groundsteer.name" . }}-calibrate-{{ list .Chart.Version .Values.model .Values.calibration (include "groundsteer.pod" .) (include "groundsteer.container" .) | toJson | sha256sum | trunc 6 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      {{- include "groundsteer.pod" . | nindent 6 }}
        {{- with .Values.calibration.photos }}
        - {{ merge (dict "name" "photos") . | toJson }}
        {{- end }}
        - {{ merge (dict "name" "output") .Values.calibration.output | toJson }}
      containers:
        - name: calibrate
          command: [groundsteer, calibrate]
          args: {{ concat (list .Values.model "--output" (printf "/output/%s" .Values.calibration.file)) .Values.calibration.args | toJson }}
          {{- include "groundsteer.container" . | nindent 10 }}
            {{- if .Values.calibration.photos }}
            - {name: photos, mountPath: /photos, readOnly: true}
            {{- end }}
            - {name: output, mountPath: /output}
{{- end }}
