import io
import json
import subprocess
import sys
import tarfile

import pytest
from ruamel.yaml import YAML

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.launch.recipe import refuse_urls
from hostprep.jobs.targets.kuberay import kubernetes_name
from hostprep.jobs.targets.ray.exporting import export_job
from hostprep.jobs.targets.ray.options import ExportOptions
from hostprep.protocol.ray_export import RayExport

RAY, KUBERAY = ExportOptions(is_kuberay=False), ExportOptions(is_kuberay=True)
RECIPE = {"script": None, "recipe": {"model": "org/model", "data": "s3://bucket/*.jsonl"}}


@pytest.fixture
def export(tmp_path):
    (tmp_path / "train.py").write_text("from transformers import Trainer")
    (tmp_path / "accelerate.yaml").write_text("distributed_type: MULTI_GPU\n")

    def run(options, out="out", **settings):
        (tmp_path / "job.yaml").write_text(json.dumps({"name": "demo", "script": "train.py"} | settings))
        run.told = export_job(load_job(tmp_path / "job.yaml"), options, tmp_path / out)
        return tmp_path / out

    return run


def read(path):
    reader = YAML(typ="safe")
    reader.version = (1, 1)  # as Kubernetes and Ray read it
    return reader.load(path)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pods(manifest):
    cluster = manifest["spec"]["rayClusterSpec"]
    return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def without_unknown_keys(schema):
    """Kubernetes drops them silently."""
    if isinstance(schema, dict):
        for inner in (*schema.get("properties", {}).values(), schema.get("items")):
            without_unknown_keys(inner)
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nodes": 4, "secrets": ["ON", "HF_TOKEN"], "requires": {"gpus": 8, "memory": "1TB", "disk": "2TiB"}},
        {"image": "pytorch/pytorch:2", "volumes": ["/datasets"], "name": "1_Run.b"},
    ],
)
@pytest.mark.slow
def test_the_manifest_validates_against_kuberays_own_definition(export, captures, settings):
    import jsonschema
    import yaml

    definition = yaml.load((captures / "kuberay/ray.io_rayjobs.yaml").read_text(), yaml.CSafeLoader)
    (schema,) = (
        each["schema"]["openAPIV3Schema"] for each in definition["spec"]["versions"] if each["name"] == "v1"
    )
    manifest = read(export(KUBERAY, **settings) / "rayjob.yaml")
    jsonschema.validate(manifest, without_unknown_keys(schema))

    pods(manifest)[1]["containers"][0]["volumeMount"] = []
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)


def test_pods_get_gpus_shared_memory_the_volume_and_secrets_by_reference(export, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_neverwritten")
    wanted = {"gpus": 8, "shared_memory": "64GiB", "disk": "2TiB"}
    out = export(KUBERAY, nodes=3, secrets=["HF_TOKEN"], output_dir="/runs/demo", requires=wanted)
    manifest = read(out / "rayjob.yaml")
    cluster, (head, worker) = manifest["spec"]["rayClusterSpec"], pods(manifest)

    assert cluster["workerGroupSpecs"][0]["replicas"] == 3
    assert worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert "nvidia.com/gpu" not in head["containers"][0]["resources"]["limits"]
    assert worker["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "64Gi"}
    for pod in (head, worker):
        (container,) = pod["containers"]
        assert {"name": "storage", "mountPath": "/runs/demo"} in container["volumeMounts"]
        assert container["env"][-1]["valueFrom"] == {"secretKeyRef": {"name": "demo", "key": "HF_TOKEN"}}
    assert read(out / "volume.yaml")["spec"]["resources"]["requests"]["storage"] == "2048Gi"
    assert not any(b"hf_neverwritten" in content for content in contents(out).values())


def test_a_lone_process_gets_all_the_gpus_of_its_node(export):
    out = export(KUBERAY, processes=1, requires={"gpus": 8})
    assert pods(read(out / "rayjob.yaml"))[1]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert RayExport.read(out).gpus_each == 8


def test_nothing_exposes_the_dashboard(export):
    text = (export(KUBERAY) / "rayjob.yaml").read_text()
    assert "serviceType: ClusterIP" in text
    assert not any(
        word in text for word in ("NodePort", "LoadBalancer", "hostPort", "hostNetwork", "Ingress: true")
    )


@pytest.mark.parametrize("options", [RAY, KUBERAY])
def test_the_same_job_gives_the_same_bytes_and_no_export_holds_another(export, options):
    first = contents(export(options))
    assert contents(export(options)) == first == contents(export(options, out="other"))
    with tarfile.open(
        fileobj=io.BytesIO(next(v for k, v in first.items() if k.name == "code.tar.gz"))
    ) as code:
        assert code.getnames() == ["accelerate.yaml", "job.yaml", "train.py"]


def test_arguments_and_variables_stay_text(export):
    odd = ["$HOME", "{{ x }}", "a b", "é\n'\""]
    spec = RayExport.read(export(RAY, args=odd, env={"A": "${B}"}, deepspeed="zero2")).spec(True, "/home/ray")
    assert spec.command == [sys.executable, "--", "train.py", *odd]
    assert (spec.env["A"], spec.output_dir) == ("${B}", "/home/ray/hostprep/demo/output")
    assert spec.env["ACCELERATE_DEEPSPEED_CONFIG_FILE"] == "/home/ray/hostprep/demo/state/deepspeed.json"


@pytest.mark.slow
def test_ray_itself_accepts_the_runtime_environment_and_the_entry_point_imports(export):
    runtime_env = pytest.importorskip("ray.runtime_env")
    out = export(RAY, requirements=["torch==2.13.0"], deepspeed="zero2", stop_timeout="5m")
    env = runtime_env.RuntimeEnv(**read(out / "runtime-env.yaml"))
    assert {"torch==2.13.0", "deepspeed"} < set(env["pip"]["packages"])
    assert int(env["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) > 300
    assert b"--from-step" in subprocess.check_output([sys.executable, "train_on_ray.py", "--help"], cwd=out)


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        (RAY, {"script": None, "command": ["x"]}, "brings its own launcher"),
        (RAY, {"accelerate": "accelerate.yaml"}, "accelerate's launcher"),
        (RAY, RECIPE | {"deepspeed": "auto"}, "chooses by the GPUs"),
        (RAY, {"image": "a/b"}, "cluster's own image"),
        (RAY, {"dstack_env": True}, "DSTACK_"),
        (RAY, {"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "gives the job its GPUs"),
        (ExportOptions(False, gpus=2), {"processes": 4}, "each node has 2 GPU"),
        (ExportOptions(False, ray_data=True), {}, "is for a recipe"),
        (ExportOptions(False, storage="s3://bucket"), {}, "not the absolute path"),
        (KUBERAY, {"args": ["--output_dir=/scratch/x"]}, "lost with the pod"),
        (KUBERAY, {"pip": {"wheelhouse": "/wheels"}}, "docker build"),
        (KUBERAY, {"checkpoints": {"copy_to": "/backup"}}, "lost with the pod"),
        (ExportOptions(True, storage="/data"), {"checkpoints": {"copy_to": "/data/backup"}}, "no backup"),
        (ExportOptions(True, storage="/data"), {"output_dir": "/database"}, "lost with the pod"),
    ],
)
def test_what_a_target_cannot_express_is_refused_and_nothing_is_written(
    export, tmp_path, options, settings, reason
):
    with pytest.raises(InputError, match=reason):
        export(options, **settings)
    assert not (tmp_path / "out").exists()


def test_what_the_scheduler_decides_is_listed(export):
    export(RAY, user="ann", port=1234, python=".venv")
    assert [subject for subject, _ in export.told.remarks] == ["user", "port", "python"]


def test_a_folder_of_other_files_is_left_alone(export, tmp_path):
    with pytest.raises(InputError, match="holds no earlier export"):
        export(RAY, out=".")
    assert not (tmp_path / "hostprep").exists()


def test_data_at_a_url_is_for_ray_alone(export, tmp_path):
    assert "HOSTPREP_RAY_CLUSTER" in RayExport.read(export(RAY, **RECIPE)).spec(False, "/").env
    with pytest.raises(InputError, match="only on Ray"):
        refuse_urls(load_job(tmp_path / "job.yaml"))


def test_names_become_distinct_dns_labels():
    names = [kubernetes_name(name) for name in ("a-b", "a_b", "A-b", "7", "x" * 64, "x" * 63)]
    assert names[0] == "a-b"
    assert len(set(names)) == len(names)
    assert all(name[0].isalpha() and name == name.lower() and len(name) <= 47 for name in names)
