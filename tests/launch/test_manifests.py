"""What is in deploy/. The tests that are marked need helm, trivy and docker-compose on PATH."""

import json
import os
import re
import subprocess

import httpx
import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from omnitriton import __version__, cli
from omnitriton.launch import configuration
from tests.support.servers import ROOT, wait_for

CHART = ROOT / "deploy/helm/omnitriton"
EVERYTHING = {
    "models": ["Qwen/Qwen3-TTS-12Hz-1.7B-Base"],
    "deploy": {"limits": {"max_streams": 7}, "voice_aliases": {"alloy": "Aunt Zoë"}},
    "apiKeySecret": "key",
    "tritonClients": [{"namespaceSelector": {"matchLabels": {"team": "voice"}}}],
    "server": {"cacheClaim": "models", "runtimeClassName": "nvidia", "env": [{"name": "HF_TOKEN", "value": "token"}]},
    "voices": {"storageClass": "nfs"},
    "gateway": {"allowedMediaDomains": ["*.example.com"], "allowedOrigins": ["https://app.example.com"]},
    "autoscaling": {"enabled": True},
    "podMonitor": {"enabled": True},
}


def run(*line, **options):
    result = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parsed(line):
    """A container's arguments, as the real command reads them."""
    program, name, *arguments = line
    assert program == "omnitriton"
    return typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params


def test_every_metric_and_label_that_the_dashboard_queries_exists(omni, omni_api):
    def missing():
        text = httpx.get(f"http://127.0.0.1:{omni.port + 2}/metrics").text + omni_api.http.get("/metrics").text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return wanted - {(sample.name, label) for sample in samples for label in (*sample.labels, "instance")}

    panels = json.loads((ROOT / "deploy/grafana/omnitriton.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    found = [re.findall(r"sum by \((.*?)\) \((?:rate\()?(\w+)", query) for query in queries]
    assert [len(each) for each in found] == [query.count("omnitriton_") for query in queries]
    wanted = {(name, label) for each in found for labels, name in each for label in labels.split(", ")}
    omni_api.chat(max_tokens=3, extra_body={"voice": "ethan", "sampling_parameters": {"talker": {"max_tokens": 2}}})
    omni_api.speak(max_new_tokens=2)
    wait_for(lambda: not missing(), missing, seconds=20)


def test_the_image_and_the_kserve_runtime_start_a_command_that_exists():
    [command] = re.findall(r"^CMD (.*)", (ROOT / "Dockerfile.triton").read_text(), re.MULTILINE)
    [container] = yaml.safe_load((ROOT / "deploy/kserve/runtime.yaml").read_text())["spec"]["containers"]
    assert parsed(json.loads(command))["host"] == parsed(container["args"])["host"] == "0.0.0.0"
    assert parsed(container["args"])["port"] == container["ports"][0]["containerPort"]
    assert parsed(container["args"])["served_model_name"] == "{{.Name}}"
    assert (
        container["image"]
        == yaml.safe_load((CHART / "values.yaml").read_text())["image"]
        == f"omnitriton:{__version__}"
    )


@pytest.mark.deploy
@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_the_chart_lints_and_its_pods_get_arguments_that_work(values, tmp_path):
    (file := tmp_path / "values.yaml").write_text(json.dumps(values))
    run("helm", "lint", "--strict", CHART, "-f", file)
    made = yaml.safe_load_all(run("helm", "template", "omnitriton", CHART, "-f", file, "--namespace", "ai"))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in made}
    (deploy := tmp_path / "deploy.yaml").write_text(objects["ConfigMap", "omnitriton"]["data"]["deploy.yaml"])
    assert configuration.resolve((), deploy).aliases == values.get("deploy", {}).get("voice_aliases", {})
    given = {}
    for part, service in (("server", "omnitriton-server"), ("gateway", "omnitriton")):
        pod = objects["Deployment", f"omnitriton-{part}"]["spec"]["template"]
        line = [each.replace("/etc/omnitriton", str(tmp_path)) for each in pod["spec"]["containers"][0]["args"]]
        given[part] = parsed(line)
        assert given[part]["drain_seconds"] < pod["spec"]["terminationGracePeriodSeconds"]
        assert objects["Service", service]["spec"]["selector"] == pod["metadata"]["labels"]
    assert list(given["server"]["models"] or ()) == values.get("models", [])
    assert list(given["gateway"]["url"]) == ["dns+omnitriton-server.ai.svc:8001"]
    assert list(given["gateway"]["origins"] or ()) == values.get("gateway", {}).get("allowedOrigins", [])
    runtime = objects["Deployment", "omnitriton-server"]["spec"]["template"]["spec"].get("runtimeClassName")
    assert runtime == values.get("server", {}).get("runtimeClassName")
    optional = {"HorizontalPodAutoscaler", "NetworkPolicy", "PersistentVolumeClaim", "PodMonitor"}
    assert optional & {kind for kind, _ in objects} == (optional if values else set())


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("target", "severity"), [("Dockerfile.triton", "LOW,MEDIUM,HIGH,CRITICAL"), (CHART, "HIGH,CRITICAL")]
)
def test_trivy_finds_no_misconfiguration(target, severity):
    offline = ["--skip-check-update", "--skip-version-check", "--disable-telemetry", "--helm-kube-version=1.34.0"]
    results = json.loads(run("trivy", "config", *offline, "--severity", severity, "-f", "json", target))["Results"]
    assert sum(result["MisconfSummary"]["Successes"] for result in results) > 0
    assert [found["Title"] for result in results for found in result.get("Misconfigurations", ())] == []


@pytest.mark.deploy
def test_compose_reads_its_files():
    files = ["-f", "deploy/compose.yaml", "-f", "deploy/compose.gpu.yaml"]
    whole = yaml.safe_load(run("docker-compose", *files, "config", env=os.environ | {"MODEL": "one two"}))
    assert list(parsed(whole["services"]["omnitriton"]["command"])["models"]) == ["one", "two"]
