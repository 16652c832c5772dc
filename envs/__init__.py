"""Tasks, tools and rewards. Text in, text out; nothing here imports JAX."""

from envs.agent_env import AgentEnv
from envs.api.server import Endpoint
from envs.formats import Format, Llama, Qwen, Tagged, Terse
from envs.game import Cue, Game
from envs.protocol import (
    Call,
    CannotFork,
    Clip,
    End,
    Env,
    Message,
    Outcome,
    Prompt,
    Reply,
    Reward,
    Rewards,
    Step,
    Suite,
    Task,
    Transcript,
    Turn,
    Unavailable,
)
from envs.replay import Replay
from envs.tool_env import ToolEnv, keep_last

__all__ = [
    "AgentEnv",
    "Call",
    "CannotFork",
    "Clip",
    "Cue",
    "End",
    "Endpoint",
    "Env",
    "Format",
    "Game",
    "Llama",
    "Message",
    "Outcome",
    "Prompt",
    "Qwen",
    "Replay",
    "Reply",
    "Reward",
    "Rewards",
    "Step",
    "Suite",
    "Tagged",
    "Task",
    "Terse",
    "ToolEnv",
    "Transcript",
    "Turn",
    "Unavailable",
    "keep_last",
]
