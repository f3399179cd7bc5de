"""What a driver would give a worker."""

from cas.controller.budget import Budget, Meter
from cas.progress import Observer
from cas.run.manage import settings_for
from cas.run.preparation import prepare
from cas.schemas.requests import StudyRequest


def job_inputs(base, data):
    settings = settings_for(StudyRequest.of(base=str(base), data=str(data), budget="1h"))
    return prepare(settings, None, Meter(Budget(1)), Observer())[1][0]
