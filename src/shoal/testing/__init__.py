"""Running tests on several ranks: a pool of rank processes, and the pytest plugin that is built on it.

pytest's own process is the controller. Each rank runs a pytest session of its own, and sends its reports there.

The plugin's public interface is the marker `@pytest.mark.ranks(*counts)`, which runs a test once on each number of
ranks in `counts`, and the fixtures `world` and `process_group`. A test fails if a count is not a positive integer, or
if it requests one of those fixtures without the marker.
"""

RANK_SESSION_PLUGIN_NAME = "shoal-rank-session"
"""The name of the plugin that only the ranks' sessions have."""
