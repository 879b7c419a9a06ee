"""deploy/, with no cluster and no container engine: its files are validated, and what they would
run is run here, with its paths in a folder and its addresses on loopback."""

import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import grpc
import httpx
import psycopg
import pytest
import yaml
from postgres_support import free_port, ordinary_user, own_postgres, program, running
from support import ROOT, agent_file

from treadle._proto.loom.v1 import weave_pb2
from treadle.client import Client
from treadle.spec.settings import load_settings
from treadle.testing import eventually

pytestmark = pytest.mark.slow
DEPLOY = ROOT / "deploy"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
FIRST_KEY = ("keys", "create", "--user", "olga", "--role", "operator", "--data")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def rendered(base, home):
    env = {"HOME": str(home), "KUBECONFIG": os.devnull}
    return list(yaml.safe_load_all(output(program("kubectl"), "kustomize", base, env=env)))


def pod_of(objects):
    (deployment,) = (each for each in objects if each["kind"] == "Deployment")
    return deployment["spec"]["template"]["spec"]


def image_environment():
    line = re.search(r"^ENV ((?:.*\\\n)*.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    return dict(re.findall(r"(\w+)=(\S+)", line))


def on_this_machine(env, root, model):
    """A container's variables. Returns them with the gRPC port and the HTTP port."""
    env = {name: f"{root}{value}" if value[0] == "/" else value for name, value in env.items()}
    port, http_port = free_port(), free_port()
    env |= {"TREADLE_HOST": "127.0.0.1", "TREADLE_PORT": port, "TREADLE_HTTP_PORT": http_port}
    env |= {"OPENAI_BASE_URL": model.url, "TREADLE_LLM_PROVIDER": "openai"}
    env |= {"PATH": PATH, "HOME": root / "home", "TMPDIR": root / "tmp"}
    env |= {"PYTHONPATH": ROOT / "src", "AWS_EC2_METADATA_DISABLED": "true"}
    for name in ("home", "tmp"):
        (root / name).mkdir(parents=True, exist_ok=True)
    return {name: str(value) for name, value in env.items()}, port, http_port


@asynccontextmanager
async def started(command, env, log):
    with log.open("wb") as file:
        process = await asyncio.create_subprocess_exec(
            *command, env=env, cwd=env["TREADLE_DIR"], stdout=file, stderr=file
        )
    try:
        await eventually(lambda: "listening" in log.read_text() or process.returncode, 60)
        assert process.returncode is None, log.read_text()
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def answers(port, path, status=200):
    with suppress(httpx.TransportError):
        async with httpx.AsyncClient(trust_env=False) as http:
            return (await http.get(f"http://127.0.0.1:{port}{path}")).status_code == status


def project(folder, files):
    """As the kubelet does: a new hidden folder, and one link that is swapped."""
    (version := folder / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")
    for name in files.keys() - set(os.listdir(folder)):
        (folder / name).symlink_to(f"..data/{name}")


def mount(objects, secret, root):
    pod = pod_of(objects)
    maps = {each["metadata"]["name"]: each["data"] for each in objects if "data" in each}
    volumes = {each["name"]: each for each in pod["volumes"]}
    for each in pod["containers"][0]["volumeMounts"]:
        volume, folder = volumes[each["name"]], root / each["mountPath"][1:]
        assert "subPath" not in each
        if "configMap" in volume:
            project(folder, maps[volume["configMap"]["name"]])
        elif "secret" in volume:
            project(folder, {one["path"]: secret[one["key"]] for one in volume["secret"]["items"]})
        else:
            folder.mkdir(parents=True, exist_ok=True)


def test_the_base_fits_the_schemas_and_confines_its_pods(tmp_path):
    from kubernetes_validate import ValidationError, latest_version, validate

    objects = rendered(DEPLOY / "kubernetes", tmp_path)
    for each in objects:
        validate(each, latest_version(), strict=True)
    kinds = {each["kind"]: each for each in objects}
    assert kinds.keys() == {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
    labels = kinds["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert kinds["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    pod = pod_of(objects)
    (container,) = pod["containers"]
    ports = {each["name"]: str(each["containerPort"]) for each in container["ports"]}
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert ports == {"grpc": env["TREADLE_PORT"], "http": env["TREADLE_HTTP_PORT"]}
    for service in (each["spec"] for each in objects if each["kind"] == "Service"):
        assert service["selector"] == labels
        assert {each["targetPort"] for each in service["ports"]} <= ports.keys()
    assert pod["securityContext"]["runAsNonRoot"] and pod["enableServiceLinks"] is False
    assert f"USER {pod['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    drain = load_settings(DEPLOY / "kubernetes", environ={}).spec.server.drain_seconds
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + drain + 5

    container["livenessProb"] = {}
    with pytest.raises(ValidationError):
        validate(kinds["Deployment"], latest_version(), strict=True)


async def test_the_deployments_pod_serves_reloads_and_drains(tmp_path, model):
    base, root = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "base"), tmp_path / "pod"
    objects = rendered(base, tmp_path)
    (container,) = pod_of(objects)["containers"]
    start, ready, alive = (
        container[f"{kind}Probe"]["httpGet"]["path"]
        for kind in ("startup", "readiness", "liveness")
    )
    with own_postgres() as postgres:
        secret = {"db-key": secrets.token_hex(32), "database-url": ordinary_user(postgres.url)}
        env = image_environment()
        for each in container["env"]:
            source = each.get("valueFrom", {}).get("secretKeyRef")
            if not (source and source.get("optional")):
                env[each["name"]] = secret[source["key"]] if source else each["value"]
        env, port, http_port = on_this_machine(env, root, model)
        mount(objects, secret, root)
        token = output("treadle", *FIRST_KEY, env["TREADLE_DATA"], env=env)
        async with (
            started(container["command"], env, tmp_path / "log") as process,
            Client(f"127.0.0.1:{port}", token=token, tls=False) as client,
        ):

            async def prompt():
                await client.ask("Hello")
                return model.requests[-1].system

            async def has_reloaded():
                return "Be edited." in await prompt()

            model.otherwise = "Done."
            assert [await answers(http_port, path) for path in (start, ready, alive)] == [True] * 3
            assert await answers(http_port, "/metrics", 401) and "helpful" in await prompt()

            (base / "agents/default.yaml").write_text(agent_file("default", "Be edited."))
            edited = rendered(base, tmp_path)
            assert pod_of(edited) == pod_of(objects)  # so no pod is replaced
            mount(edited, secret, root)
            await eventually(has_reloaded)

            postgres.stop()
            await eventually(lambda: answers(http_port, ready, 503))
            assert await answers(http_port, alive)
            postgres.start()
            await eventually(lambda: answers(http_port, ready))

            async def last_reply(_):
                process.send_signal(signal.SIGTERM)
                await eventually(lambda: answers(http_port, ready, 503))
                return "Drained." if await answers(http_port, alive) else "Taken for dead."

            model.will(last_reply)
            assert (await client.loom.Weave(weave_pb2.WeaveRequest(query="Hi"))).text == "Drained."
            assert await process.wait() == 0
    # The root file system is read-only.
    assert not os.listdir(root / "home") and os.listdir(root / "project") == ["agents"]


@pytest.fixture
def compose(tmp_path):
    """A copy of the folder, with its secrets, and what Compose makes of some files there."""
    folder = tmp_path / "deploy" / "compose"
    shutil.copytree(DEPLOY / "compose", folder, ignore=shutil.ignore_patterns("secrets"))
    output("sh", folder / "make-secrets.sh")
    env = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}

    def config(*files):
        words = [word for name in files for word in ("-f", name)] + ["config", "--format", "json"]
        return json.loads(output(program("docker-compose"), *words, cwd=folder, env=env))

    return folder, config


def test_the_compose_files_fit_the_schema(compose):
    folder, config = compose
    for files in (["compose.yaml"], ["compose.yaml", "valkey.yaml"]):
        whole = config(*files)
        services = whole["services"].values()
        assert ("valkey" in whole["services"]) == (len(files) == 2)
        assert all(each["healthcheck"]["test"] for each in services)
        mounts = [one for each in services for one in each["volumes"] if one["type"] == "bind"]
        assert all(Path(each["source"]).exists() for each in mounts)
        for each in whole["secrets"].values():
            assert Path(each["file"]).read_text().strip() not in json.dumps(whole)
    (folder / "typo.yaml").write_text("services: {replica1: {healthchek: {}}}")
    with pytest.raises(AssertionError, match="healthchek"):
        config("compose.yaml", "typo.yaml")


async def test_the_compose_services_work_together(compose, model, tmp_path):
    folder, config = compose
    services, model.otherwise = config("compose.yaml", "valkey.yaml")["services"], "Done."
    valkey_port = free_port()
    moves = {"/run/secrets": f"{folder}/secrets", "valkey:6379": f"127.0.0.1:{valkey_port}"}
    moves |= {"/etc/treadle": folder, "/etc/traefik": folder, "-p 6379": f"-p {valkey_port}"}

    def here(text):
        return re.sub("|".join(map(re.escape, moves)), lambda old: str(moves[old[0]]), text)

    def moved(*names):
        for name in names:
            (folder / name).write_text(here((folder / name).read_text()))

    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(own_postgres())
        moved("database.sql", "with-secrets.sh")
        flags = "-X", "-v", "ON_ERROR_STOP=1", "-f", folder / "database.sql"
        output(postgres.programs / "psql", *flags, postgres.url)
        moves["postgres:5432"] = postgres.url.rpartition("@")[2].partition("/")[0]

        server = program("valkey-server")
        moves["valkey-server -"] = f"{server} - --bind 127.0.0.1 --port {valkey_port}"
        moves |= {"$$": "$", "valkey-cli": server.with_name("valkey-cli")}
        command, log = list(map(here, services["valkey"]["entrypoint"])), tmp_path / "valkey.log"
        stack.enter_context(running(command, log, "Ready to accept", signal.SIGTERM, cwd=tmp_path))
        output("sh", "-c", here(services["valkey"]["healthcheck"]["test"][1]))

        processes = []
        for name in ("replica1", "replica2"):
            service, root = services[name], tmp_path / name
            shutil.copytree(folder / "project", root / "project")
            env, port, http_port = on_this_machine(image_environment(), root, model)
            env |= {key: here(value) for key, value in service["environment"].items()}
            moves[f"{name}:60051"] = f"127.0.0.1:{port}"
            moves[f"{name}:5006"] = moves["127.0.0.1:5006"] = f"127.0.0.1:{http_port}"
            entry, log = list(map(here, service["entrypoint"])), root / "log"
            token = output(*entry, *FIRST_KEY, env["TREADLE_DATA"], env=env)
            serving = started([*entry, *service["command"]], env, log)
            processes.append(await stack.enter_async_context(serving))
            output(*map(here, service["healthcheck"]["test"][1:]), env=env)
            assert '"error"' not in log.read_text() and "Valkey" not in log.read_text()

        moved("routes.yaml")
        port, http_port, ping_port = free_port(), free_port(), free_port()
        moves |= {"=:60051": f"=127.0.0.1:{port}", "=:5006": f"=127.0.0.1:{http_port}"}
        moves[":8082"] = f":{ping_port}"
        command = [program("traefik"), *map(here, services["balancer"]["command"])]
        options = {"cwd": tmp_path, "env": {"HOME": str(tmp_path)}}
        stack.enter_context(
            running(command, tmp_path / "traefik.log", "", signal.SIGKILL, **options)
        )
        await eventually(lambda: answers(http_port, "/ready"))
        assert await answers(ping_port, "/ping") and await answers(http_port, "/metrics", 401)

        client = await stack.enter_async_context(
            Client(f"127.0.0.1:{port}", token=token, tls=False)
        )

        async def say(text):
            request = weave_pb2.WeaveRequest(query=text, session_id="s")
            return [each async for each in client.loom.StreamWeave(request)][-1].partial_content

        assert [await say(f"word {number}") for number in range(4)] == ["Done."] * 4
        url = here(services["replica1"]["environment"]["TREADLE_DATABASE"])
        password = (folder / "secrets/database_password").read_text().strip()
        with psycopg.connect(url, password=password) as db:
            own = "SELECT rolsuper, '[1]'::vector::text FROM pg_roles WHERE rolname = current_user"
            assert db.execute(own).fetchall() == [(False, "[1]")]

        processes[0].kill()

        async def goes_on():
            with suppress(grpc.aio.AioRpcError):
                return [await say("more") for _ in range(3)] == ["Done."] * 3

        await eventually(goes_on)
        assert " ".join(model.requests[-1].texts).count("word") == 4
