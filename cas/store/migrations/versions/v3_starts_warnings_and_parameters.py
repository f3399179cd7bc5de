"""A study holds its start and warnings, and a trial its parameters. No release had revision 2."""

import sqlalchemy as sa
from alembic import op

from cas.values import from_json
from cas_spaces.architecture import Architecture, parameters

revision = "3"
down_revision = "1"


def upgrade() -> None:
    op.add_column("cas_studies", sa.Column("start", sa.JSON))
    op.add_column("cas_studies", sa.Column("warnings", sa.JSON))
    op.add_column("cas_trials", sa.Column("parameters", sa.JSON))
    columns = (sa.column(name, sa.JSON) for name in ("record", "parameters"))
    trials = sa.table("cas_trials", sa.column("study_id"), sa.column("number"), *columns)
    for row in op.get_bind().execute(trials.select()).all():
        architecture = from_json(Architecture, row.record["proposal"]["architecture"], "A trial")
        values = {name: value for name, (value, _) in parameters(architecture).items()}
        this = (trials.c.study_id == row.study_id) & (trials.c.number == row.number)
        op.execute(trials.update().where(this).values(parameters=values))
    for name in ("frozen", "rnns", "readout", "head"):
        op.drop_column("cas_trials", name)
