"""Choose what plays a job's episodes."""

from orarl.data.settings import MediaLimits
from orarl.envs.settings import EnvConfig
from orarl.models.dialogue import Dialogue
from orarl.tools.settings import ToolsConfig
from orarl.workers.rollout.episodes import Episodes


def make_episodes(tools: ToolsConfig, dialogue: Dialogue, env: EnvConfig, media: MediaLimits) -> Episodes:
    """Return our own loop of turns and tool calls, or what serves the user's agent."""
    if not env.agent:
        return Episodes(tools, dialogue, env, media)
    from orarl.workers.rollout.agent_episodes import AgentEpisodes  # No other job needs its web server.

    return AgentEpisodes(tools, dialogue, env, media)
