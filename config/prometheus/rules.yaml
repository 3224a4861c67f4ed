# Several replicas may export a gauge, so gauges take the max and counters the sum.
groups:
  - name: nodeclaim-reaper
    rules:
      - alert: ReaperTerminationStuck
        expr: max by (cluster) (reaper_oldest_stuck_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A claim of {{ $labels.cluster }} has been terminating for over an hour.
          runbook_url: docs/runbook.md#reaperterminationstuck
      - alert: ReaperTerminationBlocked
        expr: max by (cluster, reason) (reaper_claims_blocked) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Terminations in {{ $labels.cluster }} are blocked by {{ $labels.reason }}.
          runbook_url: docs/runbook.md#{{ $labels.reason | toLower }}
      # The label namespace lets Alertmanager route this to the team.
      - alert: ReaperNamespaceBlocksTermination
        expr: max by (cluster, pod_namespace) (reaper_claims_blocked_by_namespace) > 0
        for: 15m
        labels:
          severity: warning
          namespace: "{{ $labels.pod_namespace }}"
        annotations:
          summary: Pods of namespace {{ $labels.pod_namespace }} keep Nodes of {{ $labels.cluster }} from being removed.
          runbook_url: docs/runbook.md#reapernamespaceblockstermination
      # An empty namespace means that the Node or its NodePool holds it.
      - alert: ReaperDriftHeld
        expr: max by (cluster, nodepool, pod_namespace, reason) (reaper_oldest_held_drift_seconds) > 3 * 86400
        for: 1h
        labels:
          severity: warning
          namespace: "{{ $labels.pod_namespace }}"
        annotations:
          summary: A Node of {{ $labels.cluster }} drifted over three days ago, and {{ $labels.reason }} holds it.
          runbook_url: docs/runbook.md#reaperdriftheld
      # A Deployment whose move has failed is tried again after an hour.
      - alert: ReaperMovesFailing
        expr: sum by (cluster) (increase(reaper_moves_total{result="failed"}[2h])) >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Moves of pods in {{ $labels.cluster }} keep failing.
          runbook_url: docs/runbook.md#reapermovesfailing
      - alert: ReaperOrphans
        expr: max by (cluster) (reaper_orphans) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Instances of {{ $labels.cluster }} are billing with no claim.
          runbook_url: docs/runbook.md#reaperorphans
      - alert: ReaperDeadLetters
        expr: |
          max by (cluster) (reaper_queue_depth{queue="dead_letter"}) > 0
          or sum by (cluster) (increase(reaper_messages_total{outcome="dropped"}[30m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The fleet of {{ $labels.cluster }} has set messages aside.
          runbook_url: docs/runbook.md#reaperdeadletters
      - alert: ReaperTakeoverActive
        expr: max by (cluster) (reaper_takeover_active) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Karpenter is down in {{ $labels.cluster }}, and nothing replaces nodes.
          runbook_url: docs/runbook.md#reapertakeoveractive
      - alert: ReaperEventsMissing
        expr: |
          sum by (cluster) (increase(reaper_terminations_total[1h])) >= 3
          and max by (cluster) (reaper_event_source) == 1
          unless sum by (cluster) (increase(reaper_messages_total{kind="state_change"}[1h])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Instances of {{ $labels.cluster }} end, but only polling notices.
          runbook_url: docs/runbook.md#reapereventsmissing
      - alert: ReaperThrottled
        expr: |
          sum by (cluster) (rate(reaper_ec2_calls_total{result="throttled"}[5m]))
          / sum by (cluster) (rate(reaper_ec2_calls_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: EC2 is throttling the fleet of {{ $labels.cluster }}.
          runbook_url: docs/runbook.md#reaperthrottled
      - alert: ReaperNoLeader
        expr: max by (cluster) (reaper_leader) == 0 unless on (cluster) max by (cluster) (reaper_cluster_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica in {{ $labels.cluster }} publishes deletions.
          runbook_url: docs/runbook.md#reapernoleader
      - alert: ReaperDependencyDown
        expr: max by (cluster, dependency) (reaper_dependency_up) == 0 unless on (cluster) reaper_cluster_up
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No replica in {{ $labels.cluster }} can use {{ $labels.dependency }}.
          runbook_url: docs/runbook.md#reaperdependencydown
      # Only a fleet for many clusters exports these two. The first stands in for the two alerts above.
      - alert: ReaperClusterNotServed
        expr: max by (cluster) (reaper_cluster_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica can serve {{ $labels.cluster }}.
          runbook_url: docs/runbook.md#reaperclusternotserved
      - alert: ReaperClusterGone
        expr: max by (cluster) (reaper_instances_left_behind) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Cluster {{ $labels.cluster }} has gone, and its instances are billing.
          runbook_url: docs/runbook.md#reaperclustergone
      # A cluster that is taken off the list of a hub that still runs is not down.
      - alert: ReaperFleetDown
        expr: |
          max by (cluster) (max_over_time(reaper_build_info[1d]) unless on (job, namespace) reaper_cluster_up)
          unless max by (cluster) (reaper_build_info)
          or absent(max_over_time(reaper_build_info[1d]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of nodeclaim-reaper is being scraped.
          runbook_url: docs/runbook.md#reaperfleetdown
