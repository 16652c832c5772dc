"""What several test files share, and the scripts and configs that tests run as processes."""

from pathlib import Path

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
