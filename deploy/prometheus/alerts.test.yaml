rule_files: [../helm/groundsteer/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: each gate raises only its matching alert
    interval: 1m
    input_series:
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="steady", method="guard", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="steady", method="guard", settings="default"}', values: 0+130x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="steady", method="guard"}', values: 0.12x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="steady", method="retract", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="steady", method="retract", settings="default"}', values: 0+0x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="steady", method="retract"}', values: 0.02x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="drifted", method="guard", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="drifted", method="guard", settings="default"}', values: 0+500x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="drifted", method="guard"}', values: 0.12x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="open", method="guard", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="open", method="guard", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="open", method="guard"}', values: 0.12x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="shut", method="guard", settings="default"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="shut", method="guard", settings="default"}', values: 0+0x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="shut", method="guard"}', values: 0.12x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="quiet", method="guard", settings="default"}', values: 0+10x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="quiet", method="guard", settings="default"}', values: 0+0x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="quiet", method="guard"}', values: 0.12x90}
      - {series: 'groundsteer_tokens_total{job="groundsteer", profile="experiment", method="guard", settings="custom"}', values: 0+1000x90}
      - {series: 'groundsteer_gate_active_tokens_total{job="groundsteer", profile="experiment", method="guard", settings="custom"}', values: 0+1000x90}
      - {series: 'groundsteer_expected_activation_rate{job="groundsteer", profile="experiment", method="guard"}', values: 0.12x90}
    promql_expr_test:
      - expr: count by (alertname, profile) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="GroundsteerGateDrift", profile="drifted"}', value: 1}
          - {labels: '{alertname="GroundsteerGateStuckOpen", profile="open"}', value: 1}
          - {labels: '{alertname="GroundsteerGateStuckShut", profile="shut"}', value: 1}
  - name: a stalled or unreachable engine alerts, and a busy or idle one does not
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{job="groundsteer", instance="stalled"}', values: 3x40}
      - {series: 'vllm:num_requests_waiting{job="groundsteer", instance="stalled"}', values: 0x40}
      - {series: 'vllm:generation_tokens_total{job="groundsteer", instance="stalled"}', values: 9+0x40}
      - {series: 'vllm:num_requests_running{job="groundsteer", instance="busy"}', values: 3x40}
      - {series: 'vllm:num_requests_waiting{job="groundsteer", instance="busy"}', values: 0x40}
      - {series: 'vllm:generation_tokens_total{job="groundsteer", instance="busy"}', values: 9+50x40}
      - {series: 'vllm:num_requests_running{job="groundsteer", instance="idle"}', values: 0x40}
      - {series: 'vllm:num_requests_waiting{job="groundsteer", instance="idle"}', values: 0x40}
      - {series: 'vllm:generation_tokens_total{job="groundsteer", instance="idle"}', values: 9+0x40}
      - {series: 'up{job="groundsteer", instance="lost"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GroundsteerEngineStalled", instance="stalled"}', value: 1}
          - {labels: '{alertname="GroundsteerDown", instance="lost"}', value: 1}
  - name: a regression in the steered arm alerts, and an equal defect rate or a small sample does not
    interval: 1m
    input_series:
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="worse", arm="plain", finish_reason="stop"}', values: 0+90x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="worse", arm="plain", finish_reason="length"}', values: 0+10x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="worse", arm="steered", finish_reason="stop"}', values: 0+7x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="worse", arm="steered", finish_reason="length"}', values: 0+3x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="alike", arm="plain", finish_reason="stop"}', values: 0+70x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="alike", arm="plain", finish_reason="length"}', values: 0+30x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="alike", arm="steered", finish_reason="stop"}', values: 0+6.5x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="alike", arm="steered", finish_reason="length"}', values: 0+3.5x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="quiet", arm="plain", finish_reason="stop"}', values: 0+90x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="quiet", arm="plain", finish_reason="length"}', values: 0+10x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="quiet", arm="steered", finish_reason="stop"}', values: 0+0x40}
      - {series: 'groundsteer_arm_replies_total{job="groundsteer", namespace="quiet", arm="steered", finish_reason="length"}', values: 0+0.5x40}
    promql_expr_test:
      - expr: count by (alertname, namespace, fault) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="GroundsteerSteeredRepliesWorse", namespace="worse", fault="hit the token limit"}', value: 1}
