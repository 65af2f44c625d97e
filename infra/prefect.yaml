# prefect work-pool create corpuscle --type process
# prefect deploy --all --prefect-file infra/prefect.yaml
# prefect worker start --pool corpuscle
#
# The worker's environment names the corpus (CORPUSCLE_CORPUS), the credentials and the cluster (RAY_ADDRESS).
name: corpuscle

pull: []  # the flows are part of the installed package

deployments:
  - name: nightly
    entrypoint: corpuscle.flows.ingest.refresh
    description: Brings the corpus up to date with all of its sources.
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    # A night that finds the last one still running is skipped.
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: corpuscle

  - name: weekly
    entrypoint: corpuscle.flows.upkeep.upkeep
    description: Compacts, verifies and collects garbage.
    schedules:
      - cron: "0 14 * * 0"
        timezone: UTC
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: corpuscle
