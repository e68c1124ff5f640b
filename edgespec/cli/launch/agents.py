"""How each agent is pointed at a server: by arguments, its environment and temporary files, never its own settings.

Anyone on the machine can read a process's arguments, so the key is never among them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import InputError

_TIMEOUT_SECONDS = 3600  # a small machine can take longer over a first prompt than the agents' own 10 minutes
_REPLY_TOKENS = 8192

Invocation = tuple[list[str], dict[str, str]]  # arguments, and variables of the environment


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A model on a server. `capabilities` are as `/api/show` names them."""

    url: str
    key: str
    model: str
    context: int
    capabilities: list[str]

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free. Their defaults would leave a small one no room for a prompt."""
        return min(_REPLY_TOKENS, self.context // 4)


@dataclass(frozen=True, kw_only=True)
class Agent:
    """`invocation` takes the user's further arguments, and a private folder that lasts as long as the agent."""

    title: str
    invocation: Callable[[Endpoint, list[str], Path], Invocation]
    least_context: int  # for its first prompt, a reply, and some work before it compacts
    calls_tools: bool = True


def _claude(endpoint: Endpoint, arguments: list[str], folder: Path) -> Invocation:
    if any(word.partition("=")[0] == "--settings" for word in arguments):
        raise InputError(
            "Claude Code takes only one --settings, and launch needs that to name the server. "
            "Put yours in .claude/settings.local.json."
        )
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("ANTHROPIC_AWS", "BEDROCK", "FOUNDRY", "MANTLE", "VERTEX")]
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        **dict.fromkeys(("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", *clouds), ""),
        **dict.fromkeys(("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers), endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "API_TIMEOUT_MS": str(_TIMEOUT_SECONDS * 1000),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The `env` of the user's settings outranks the environment, and only --settings outranks that.
    settings = folder / "settings.json"
    settings.write_text(json.dumps({"env": variables}))
    # In the automatic mode the model would judge which commands are safe to run.
    return ["--settings", str(settings), "--permission-mode", "default", *arguments], variables


def _codex(endpoint: Endpoint, arguments: list[str], folder: Path) -> Invocation:
    settings = {
        "model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_provider": "edgespec",
        "model_providers.edgespec.name": "edgespec",
        "model_providers.edgespec.base_url": f"{endpoint.url}/v1",
        "model_providers.edgespec.wire_api": "responses",
        "model_providers.edgespec.env_key": "EDGESPEC_AGENT_KEY",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
    }
    # These values are spelled alike in JSON and TOML.
    overrides = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    # A -c after a subcommand can discard every -c before it, and with those the provider. So all go first.
    others, words = [], iter(arguments)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word in ("-c", "--config"):
            overrides.append(next(words, ""))
        elif word.startswith(("-c", "--config=")):
            overrides.append(word.removeprefix("-c").removeprefix("--config").removeprefix("="))
        else:
            others.append(word)
    return [*(word for each in overrides for word in ("-c", each)), *others], {"EDGESPEC_AGENT_KEY": endpoint.key}


def _opencode(endpoint: Endpoint, arguments: list[str], folder: Path) -> Invocation:
    model = {
        "limit": {"context": endpoint.context, "output": endpoint.reply_tokens},
        "modalities": {
            "input": ["text", "image"] if "vision" in endpoint.capabilities else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key, "timeout": _TIMEOUT_SECONDS * 1000},
        "models": {endpoint.model: model},
    }
    settings = {
        "provider": {"edgespec": provider},
        "enabled_providers": ["edgespec"],
        **dict.fromkeys(("model", "small_model"), f"edgespec/{endpoint.model}"),
        "share": "disabled",
    }
    switches = dict.fromkeys(("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"), "1")
    return arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), **switches}


def _aider(endpoint: Endpoint, arguments: list[str], folder: Path) -> Invocation:
    model, metadata = f"openai/{endpoint.model}", folder / "metadata.json"
    facts = {
        "max_input_tokens": endpoint.context - endpoint.reply_tokens,
        "max_output_tokens": endpoint.reply_tokens,
        "supports_vision": "vision" in endpoint.capabilities,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    metadata.write_text(json.dumps({model: facts}))
    # Flags, since a project's .env file outranks the environment.
    flags = [
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--openai-api-base={endpoint.url}/v1",
        f"--set-env=OPENAI_BASE_URL={endpoint.url}/v1",  # which LiteLLM prefers to that
        f"--model-metadata-file={metadata}",
        f"--timeout={_TIMEOUT_SECONDS}",
        *("--no-analytics", "--no-check-update", "--no-show-release-notes"),
    ]
    keys = dict.fromkeys(("OPENAI_API_KEY", "AIDER_OPENAI_API_KEY"), endpoint.key)
    return [*flags, *arguments], {**keys, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


# By the name of its program.
AGENTS = {
    "claude": Agent(title="Claude Code", invocation=_claude, least_context=48_000),
    "codex": Agent(title="Codex", invocation=_codex, least_context=32_000),
    "opencode": Agent(title="OpenCode", invocation=_opencode, least_context=32_000),
    "aider": Agent(title="aider", invocation=_aider, least_context=16_000, calls_tools=False),
}
