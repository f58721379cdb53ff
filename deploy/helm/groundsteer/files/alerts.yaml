groups:
  - name: groundsteer
    rules:
      # Counts only requests at the recommended settings, and needs over 2000 tokens for a stable rate.
      - record: groundsteer:activation_rate:30m
        expr: |
          sum by (namespace, job, profile, method) (increase(groundsteer_gate_active_tokens_total{job="groundsteer", settings="default"}[30m]))
          / (sum by (namespace, job, profile, method) (increase(groundsteer_tokens_total{job="groundsteer", settings="default"}[30m])) > 2000)
      # retract is excluded, because short completions often contain no claim to retract.
      - record: groundsteer:expected_activation_rate
        expr: max by (namespace, job, profile, method) (groundsteer_expected_activation_rate{job="groundsteer", method!="retract"})

      # 0.916 is ln 2.5.
      - alert: GroundsteerGateDrift
        expr: |
          abs(ln(groundsteer:activation_rate:30m{job="groundsteer"} / groundsteer:expected_activation_rate)) > 0.916
          and abs(groundsteer:activation_rate:30m - groundsteer:expected_activation_rate) > 0.02
          and groundsteer:activation_rate:30m > 0.001 < 0.999
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} of {{ $labels.profile }} has an activation rate far from its calibrated rate"
          action: Traffic differs from the calibration images. Run groundsteer evaluate on a sample of it, and calibrate again if the gain is gone.
      - alert: GroundsteerGateStuckOpen
        expr: groundsteer:activation_rate:30m{job="groundsteer"} >= 0.999 and groundsteer:expected_activation_rate < 0.9
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.method }} of {{ $labels.profile }} is active on every token"
          action: Inspect a few completions, then check that the weights and image settings are those in groundsteer profile show.
      - alert: GroundsteerGateStuckShut
        expr: groundsteer:activation_rate:30m{job="groundsteer"} <= 0.001 and groundsteer:expected_activation_rate > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} of {{ $labels.profile }} is never active"
          action: Completions are unsteered. Check that the profile was calibrated for these weights, and on prompts similar to the traffic.

      # The two arms of --steer-share.
      - record: groundsteer:arm_replies:30m
        expr: sum by (namespace, job, arm) (increase(groundsteer_arm_replies_total{job="groundsteer"}[30m])) >= 30
      - record: groundsteer:arm_fault_share:30m
        labels: {fault: collapse}
        expr: |
          sum by (namespace, job, arm) (increase(groundsteer_arm_collapsed_replies_total{job="groundsteer"}[30m]))
          / groundsteer:arm_replies:30m
      - record: groundsteer:arm_fault_share:30m
        labels: {fault: hit the token limit}
        expr: |
          sum by (namespace, job, arm) (increase(groundsteer_arm_replies_total{job="groundsteer", finish_reason="length"}[30m]))
          / groundsteer:arm_replies:30m
      - record: groundsteer:arm_fault_standard_error:30m
        expr: |
          sqrt(sum without (arm) (
            clamp_min(groundsteer:arm_fault_share:30m{job="groundsteer"} * (1 - groundsteer:arm_fault_share:30m), 0)
            / ignoring (fault) group_left groundsteer:arm_replies:30m
          ))
      - alert: GroundsteerSteeredRepliesWorse
        expr: |
          groundsteer:arm_fault_share:30m{job="groundsteer", arm="steered"}
          - ignoring (arm) groundsteer:arm_fault_share:30m{arm="plain"}
          > 0.01 + 3 * groundsteer:arm_fault_standard_error:30m
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Steered completions {{ $labels.fault }} more often than unsteered ones"
          action: Restore the previous profile in --profile-dir, or set --steer-share 0. Then compare completions with groundsteer evaluate.

      - alert: GroundsteerProfileRefused
        expr: max by (namespace, job, profile) (groundsteer_profile_file_refused{job="groundsteer"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The file of profile {{ $labels.profile }} is not in use"
          action: GET /v1/steering/profiles gives the reason. Replace or remove the file.
      - alert: GroundsteerEngineStalled
        expr: |
          sum by (namespace, job, instance, engine) (vllm:num_requests_running{job="groundsteer"} + vllm:num_requests_waiting) > 0
          and sum by (namespace, job, instance, engine) (increase(vllm:generation_tokens_total[3m])) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has pending requests but generates no tokens"
          action: Save its log, then restart it.
      - alert: GroundsteerDown
        expr: up{job="groundsteer"} == 0
        for: 25m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been unreachable for longer than a model takes to load"
          action: Read the end of its log, which names the profile, flag or self-test that stopped it.
