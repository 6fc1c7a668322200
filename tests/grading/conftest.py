import pytest

from lit_reason.grading.grader import Grader


@pytest.fixture(scope="session")
def grader():
    shared = Grader()
    yield shared
    shared.close()
