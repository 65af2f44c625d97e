"""Checks that infra/ is consistent with the product. flows/test_scheduled_refresh.py runs its Prefect deployment."""

import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from corpuscle.cli.main import app
from corpuscle.schemas.settings import Settings

INFRA = Path(__file__).parents[1] / "infra"
JOB, SERVICE, COMPOSE = (
    yaml.safe_load((INFRA / name).read_text())
    for name in ("kuberay/ingest-job.yaml", "kuberay/service.yaml", "compose.yaml")
)


def test_every_variable_is_a_setting():
    text = "".join(path.read_text() for path in INFRA.rglob("*.yaml"))
    names = {name.lower() for name in re.findall(r"CORPUSCLE_(\w+)", text)}
    assert "pdf_mode" in names and names <= Settings.model_fields.keys()


@pytest.mark.parametrize("command", [shlex.split(JOB["spec"]["entrypoint"]), COMPOSE["services"]["serve"]["command"]])
def test_every_command_parses(command):
    _, name, *arguments = command
    typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_job_cluster_gpus_matches_max_replicas():
    cluster = JOB["spec"]["rayClusterSpec"]
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    (embed,) = (group for group in cluster["workerGroupSpecs"] if group["groupName"] == "embed")
    assert {"name": "CORPUSCLE_CLUSTER_GPUS", "value": str(embed["maxReplicas"])} in head["env"]


def test_serve_config_has_valid_import_path_and_settings():
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema(**yaml.safe_load(SERVICE["spec"]["serveConfigV2"])).applications
    module, _, builder = application.import_path.partition(":")
    assert callable(getattr(importlib.import_module(module), builder))
    assert Settings(**application.args).shards == 2


def test_api_and_shards_are_pinned_to_query_group():
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema(**yaml.safe_load(SERVICE["spec"]["serveConfigV2"])).applications
    expected_names = ["api", *(f"shard-{index}" for index in range(application.args["shards"]))]
    assert [deployment.name for deployment in application.deployments] == expected_names
    groups = SERVICE["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    for deployment in application.deployments:
        selector = deployment.ray_actor_options.label_selector.items()
        assert [group["groupName"] for group in groups if selector <= group.get("labels", {}).items()] == ["query"]
        assert deployment.ray_actor_options.num_cpus == 0  # the override replaces the application's options


def test_compose_builds_the_image_once():
    services = [service for service in COMPOSE["services"].values() if service["image"] == "corpuscle"]
    assert sum("build" in service for service in services) == 1
    assert {service["pull_policy"] for service in services} == {"never"}


@pytest.mark.parametrize("service", ["serve", "worker"])
def test_compose_passes_on_every_model_setting(service):
    expected = {f"CORPUSCLE_{name.upper()}" for name in Settings.model_fields if name.startswith("llm_")}
    assert expected <= {name for name, value in COMPOSE["services"][service]["environment"].items() if value is None}


@pytest.mark.parametrize("executable", ["silo", "minio"])
def test_storage_command_starts_server_of_either_image(tmp_path, executable):
    for name in (executable, "mkdir"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"')
        (tmp_path / name).chmod(0o755)
    script = COMPOSE["services"]["minio"]["command"][0].replace("$$", "$")
    output = subprocess.check_output(["/bin/sh", "-c", script], env={"PATH": str(tmp_path)}, text=True)
    assert output.splitlines() == ["mkdir -p /data/corpuscle", f"{executable} server /data --address :9000"]


def test_both_images_find_the_driver_that_gke_mounts():
    base_stage = (INFRA / "Dockerfile").read_text().partition("FROM base")[0]
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in base_stage


def test_alert_covers_failed_crashed_and_unresponsive_runs():
    from prefect.events.schemas.automations import AutomationCore

    definitions = yaml.safe_load((INFRA / "prefect-automations.yaml").read_text())["automations"]
    heartbeat_check, alert = map(AutomationCore.model_validate, definitions)
    deployments = yaml.safe_load((INFRA / "prefect.yaml").read_text())["deployments"]
    flow_names = [deployment["entrypoint"].rpartition(".")[2] for deployment in deployments]
    assert all(
        definition["trigger"]["match_related"]["prefect.resource.name"] == flow_names for definition in definitions
    )
    assert heartbeat_check.actions[0].state == "CRASHED"
    assert {"prefect.flow-run.Failed", "prefect.flow-run.Crashed"} <= alert.trigger.expect


def forbid_unknown_fields(schema):
    """Forbid additional properties in `schema`, because Kubernetes silently drops a misspelled field."""
    if isinstance(schema, dict):
        schema = {key: forbid_unknown_fields(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="set KUBERAY_CRDS to KubeRay's config/crd/bases")
@pytest.mark.parametrize("manifest", [JOB, SERVICE], ids=["job", "service"])
def test_manifests_match_kuberay_schemas(manifest):
    definition = Path(os.environ["KUBERAY_CRDS"], f"ray.io_{manifest['kind'].lower()}s.yaml").read_text()
    (version,) = (v for v in yaml.load(definition, yaml.CSafeLoader)["spec"]["versions"] if v["name"] == "v1")
    jsonschema.Draft4Validator(forbid_unknown_fields(version["schema"]["openAPIV3Schema"])).validate(manifest)
