# promtool test rules config/prometheus/rules_test.yaml
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'reaper_oldest_stuck_seconds{cluster="blue",instance="a"}', values: 3000+60x60}
      - {series: 'reaper_oldest_stuck_seconds{cluster="blue",instance="b"}', values: 3000+60x60}
    alert_rule_test:
      - {alertname: ReaperTerminationStuck, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperTerminationStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: A claim of blue has been terminating for over an hour.
              runbook_url: docs/runbook.md#reaperterminationstuck
  - interval: 1m
    input_series:
      - {series: 'reaper_claims_blocked{cluster="blue",reason="NotOwned"}', values: 1x60}
      - {series: 'reaper_claims_blocked{cluster="blue",reason="Stalled"}', values: 0x60}
    alert_rule_test:
      - {alertname: ReaperTerminationBlocked, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperTerminationBlocked
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, reason: NotOwned, severity: warning}
            exp_annotations:
              summary: Terminations in blue are blocked by NotOwned.
              runbook_url: docs/runbook.md#notowned
  - interval: 1m
    input_series:
      - {series: 'reaper_orphans{cluster="blue",instance="a"}', values: 2x60}
      - {series: 'reaper_orphans{cluster="blue",instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: ReaperOrphans, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperOrphans
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: Instances of blue are billing with no claim.
              runbook_url: docs/runbook.md#reaperorphans
  - interval: 1m
    input_series:
      - {series: 'reaper_queue_depth{cluster="blue",queue="dead_letter"}', values: 0x10 1x50}
      - {series: 'reaper_queue_depth{cluster="blue",queue="work"}', values: 9x60}
    alert_rule_test:
      - {alertname: ReaperDeadLetters, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperDeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: The fleet of blue has set messages aside.
              runbook_url: docs/runbook.md#reaperdeadletters
  - interval: 1m
    input_series:
      - {series: 'reaper_takeover_active{cluster="blue"}', values: 0x10 1x50}
    alert_rule_test:
      - {alertname: ReaperTakeoverActive, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperTakeoverActive
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: critical}
            exp_annotations:
              summary: Karpenter is down in blue, and nothing replaces nodes.
              runbook_url: docs/runbook.md#reapertakeoveractive
  - interval: 1m
    input_series:
      - {series: 'reaper_terminations_total{cluster="blue"}', values: 0+1x60}
      - {series: 'reaper_event_source{cluster="blue"}', values: 1x60}
      - {series: 'reaper_messages_total{cluster="blue",kind="state_change"}', values: 0x60}
      - {series: 'reaper_terminations_total{cluster="green"}', values: 0+1x60}
      - {series: 'reaper_event_source{cluster="green"}', values: 1x60}
      - {series: 'reaper_messages_total{cluster="green",kind="state_change"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: ReaperEventsMissing, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperEventsMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: Instances of blue end, but only polling notices.
              runbook_url: docs/runbook.md#reapereventsmissing
  - interval: 1m
    input_series:
      - {series: 'reaper_ec2_calls_total{cluster="blue",result="throttled"}', values: 0+5x60}
      - {series: 'reaper_ec2_calls_total{cluster="blue",result="ok"}', values: 0+10x60}
    alert_rule_test:
      - {alertname: ReaperThrottled, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperThrottled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: EC2 is throttling the fleet of blue.
              runbook_url: docs/runbook.md#reaperthrottled
  - interval: 1m
    input_series:
      - {series: 'reaper_leader{cluster="blue",instance="a"}', values: 1x10 0x50}
      - {series: 'reaper_leader{cluster="blue",instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: ReaperNoLeader, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: critical}
            exp_annotations:
              summary: No replica in blue publishes deletions.
              runbook_url: docs/runbook.md#reapernoleader
  - interval: 1m
    input_series:
      - {series: 'reaper_dependency_up{cluster="blue",dependency="ec2"}', values: 0x60}
      - {series: 'reaper_dependency_up{cluster="blue",dependency="queue"}', values: 1x60}
    alert_rule_test:
      - {alertname: ReaperDependencyDown, eval_time: 5m, exp_alerts: []}
      - alertname: ReaperDependencyDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, dependency: ec2, severity: critical}
            exp_annotations:
              summary: No replica in blue can use ec2.
              runbook_url: docs/runbook.md#reaperdependencydown
  - interval: 1m
    input_series:
      - {series: 'reaper_build_info{cluster="blue"}', values: 1x10 stale}
      - {series: 'reaper_build_info{cluster="green"}', values: 1x60}
      - {series: 'reaper_build_info{cluster="unlisted", job="hub"}', values: 1x10 stale}
      - {series: 'reaper_cluster_up{cluster="listed", job="hub"}', values: 1x60}
    alert_rule_test:
      - {alertname: ReaperFleetDown, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperFleetDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: critical}
            exp_annotations:
              summary: No replica of nodeclaim-reaper is being scraped.
              runbook_url: docs/runbook.md#reaperfleetdown
  - interval: 1m
    input_series:
      - {series: 'reaper_claims_blocked_by_namespace{cluster="blue",namespace="reaper",pod_namespace="shop"}', values: 2x60}
      - {series: 'reaper_claims_blocked_by_namespace{cluster="blue",namespace="reaper",pod_namespace="(other)"}', values: 0x60}
    alert_rule_test:
      - {alertname: ReaperNamespaceBlocksTermination, eval_time: 10m, exp_alerts: []}
      - alertname: ReaperNamespaceBlocksTermination
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, namespace: shop, pod_namespace: shop, severity: warning}
            exp_annotations:
              summary: Pods of namespace shop keep Nodes of blue from being removed.
              runbook_url: docs/runbook.md#reapernamespaceblockstermination
  - interval: 1m
    input_series:
      - {series: 'reaper_cluster_up{cluster="blue",instance="a"}', values: 0x60}
      - {series: 'reaper_cluster_up{cluster="green",instance="a"}', values: 0x60}
      - {series: 'reaper_cluster_up{cluster="green",instance="b"}', values: 1x60}
      - {series: 'reaper_leader{cluster="blue"}', values: 0x60}
      - {series: 'reaper_dependency_up{cluster="blue",dependency="cache"}', values: 0x60}
      - {series: 'reaper_instances_left_behind{cluster="blue"}', values: 3x60}
      - {series: 'reaper_instances_left_behind{cluster="green"}', values: 0x60}
    alert_rule_test:
      - {alertname: ReaperNoLeader, eval_time: 20m, exp_alerts: []}
      - {alertname: ReaperDependencyDown, eval_time: 20m, exp_alerts: []}
      - alertname: ReaperClusterNotServed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: critical}
            exp_annotations:
              summary: No replica can serve blue.
              runbook_url: docs/runbook.md#reaperclusternotserved
      - alertname: ReaperClusterGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: Cluster blue has gone, and its instances are billing.
              runbook_url: docs/runbook.md#reaperclustergone
  - interval: 1m
    input_series:
      - {series: 'reaper_moves_total{cluster="blue",instance="a",result="failed"}', values: 0x10 1x110}
      - {series: 'reaper_moves_total{cluster="blue",instance="b",result="failed"}', values: 0x80 1x40}
      - {series: 'reaper_moves_total{cluster="blue",instance="a",result="undone"}', values: 0+1x120}
    alert_rule_test:
      - {alertname: ReaperMovesFailing, eval_time: 70m, exp_alerts: []}
      - alertname: ReaperMovesFailing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {cluster: blue, severity: warning}
            exp_annotations:
              summary: Moves of pods in blue keep failing.
              runbook_url: docs/runbook.md#reapermovesfailing
  # The leader changes, and the series with it.
  - interval: 1m
    input_series:
      - series: 'reaper_oldest_held_drift_seconds{cluster="blue",instance="a",nodepool="web",pod_namespace="shop",reason="DoNotDisrupt"}'
        values: 258600+60x40 stale
      - series: 'reaper_oldest_held_drift_seconds{cluster="blue",instance="b",nodepool="web",pod_namespace="shop",reason="DoNotDisrupt"}'
        values: _x41 261060+60x60
    alert_rule_test:
      - {alertname: ReaperDriftHeld, eval_time: 65m, exp_alerts: []}
      - alertname: ReaperDriftHeld
        eval_time: 75m
        exp_alerts:
          - exp_labels: {cluster: blue, nodepool: web, pod_namespace: shop, namespace: shop, reason: DoNotDisrupt, severity: warning}
            exp_annotations:
              summary: A Node of blue drifted over three days ago, and DoNotDisrupt holds it.
              runbook_url: docs/runbook.md#reaperdriftheld
