"""The real agents, started through `jan-api launch`."""

from tests.support import kit
from tests.support.answers import Use
from tests.support.home import JAN_API
from tests.support.offline import confined_to
from tests.support.processes import Service

HEADLESS = {
    "claude": ["--allowedTools", "Bash", "--permission-mode", "default", "--print"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "pi": ["--print"],
    "opencode": ["run"],
}


def shell_call(agent, command):
    """A call to the agent's own tool for shell commands."""
    tools = {"claude": ("Bash", "command"), "codex": ("exec_command", "cmd")}
    tool, parameter = tools.get(agent, ("bash", "command"))
    return Use(tool, {parameter: command})


def project_folder(gateway):
    folder = gateway.home.path / "project"
    folder.mkdir(exist_ok=True)
    return folder


def run_agent(gateway, agent, prompt, *args, options=(), env=None):
    """All that it printed, after it has succeeded. `args` are the agent's, `options` are launch's."""
    command = [*JAN_API, "launch", agent, *options, "--", *HEADLESS[agent], *args, prompt]
    path = kit.node_path(kit.npm_program(agent).parent)
    return run_client(gateway, agent, command, {"PATH": path} | (env or {}))


def run_codex_as_it_comes(gateway, prompt):
    """Without `launch`, which names a model: Codex is told of the gateway and of nothing else."""
    provider = f'{{name = "gateway", base_url = "{gateway.url}", env_key = "KEY", wire_api = "responses"}}'
    settings = ["--config", 'model_provider="gateway"', "--config", f"model_providers.gateway={provider}"]
    command = [kit.npm_program("codex"), *settings, *HEADLESS["codex"], prompt]
    return run_client(gateway, "codex", command, {"KEY": gateway.key or "unused"})


def run_client(gateway, name, command, env):
    """Runs a program that can reach only the gateway. Gives all that it printed, after it has succeeded."""
    quiet = {"PI_OFFLINE": "1", "DISABLE_AUTOUPDATER": "1"}
    env = gateway.home.env | gateway.env | quiet | {"PATH": kit.node_path(), "SHELL": "/bin/bash"} | env
    log_path = gateway.home.path / f"{name}.log"
    log_path.unlink(missing_ok=True)
    with confined_to(gateway.port) as confinement:
        run = Service([*confinement, *command], log_path, env=env, cwd=project_folder(gateway))
        try:
            code = run.process.wait(240)
        finally:
            run.kill()
            print(f"--- output of {name} ---\n{run.log[-10_000:]}")
    assert code == 0, f"{name} exited with {code}."
    return run.log
