from tests.support.hollow_models import hollow  # noqa: F401
from tests.support.hub import hub  # noqa: F401
