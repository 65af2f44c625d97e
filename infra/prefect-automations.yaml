# Set block_document_id to a notification block's id (`prefect block ls`), then:
#
#   prefect automation create --from-file infra/prefect-automations.yaml
automations:
  # A run whose machine is lost cannot report its own state. Heartbeats are sent every 180 s by default.
  - name: corpuscle-crash-unresponsive-runs
    trigger:
      type: event
      posture: Proactive
      match: {prefect.resource.id: "prefect.flow-run.*"}
      match_related: &flows
        prefect.resource.role: flow
        prefect.resource.name: [refresh, upkeep]
      after: [prefect.flow-run.heartbeat]
      expect:
        - prefect.flow-run.heartbeat
        - prefect.flow-run.Completed
        - prefect.flow-run.Failed
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Crashed
      for_each: [prefect.resource.id]
      threshold: 1
      within: 600
    actions:
      - type: change-flow-run-state
        state: CRASHED
        message: No heartbeat for 600 s.

  - name: corpuscle-notify-on-failure
    trigger:
      type: event
      posture: Reactive
      match: {prefect.resource.id: "prefect.flow-run.*"}
      match_related: *flows
      expect: [prefect.flow-run.Failed, prefect.flow-run.Crashed]
      for_each: [prefect.resource.id]
      threshold: 1
    actions:
      - type: send-notification
        block_document_id: 00000000-0000-0000-0000-000000000000
        subject: "Corpuscle: {{ flow.name }} is {{ flow_run.state.name }}"
        body: "{{ flow_run.state.message }}"
