"""A saved W&B workspace with the charts of a run."""

from typing import Any

from dist_ssl.errors import Failure, UserError, missing_extra
from dist_ssl.runs.reporting.charts import CAPTIONS, SECTIONS, Chart
from dist_ssl.runs.reporting.wandb_client import is_logged_in


def build_workspace(entity: str, project: str, *, captions: bool = False) -> Any:
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as panels
    except ImportError:
        raise missing_extra("The dashboard", "dashboard") from None

    def plot(chart: Chart) -> Any:
        return panels.LinePlot(title=chart.title, x="step", y=list(chart.metrics))

    sections = [
        workspaces.Section(name=name, is_open=True, panels=list(map(plot, charts)))
        for name, charts in SECTIONS.items()
        if captions or name != CAPTIONS
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="dist-ssl",
        sections=sections,
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def create_dashboard(entity: str, project: str, *, captions: bool = False) -> str:
    """Return its URL."""
    workspace = build_workspace(entity, project, captions=captions)
    if not is_logged_in():
        raise UserError("You are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY.")
    try:
        return workspace.save().url
    except Exception as error:
        raise Failure(f"W&B did not save the dashboard for {entity}/{project}: {error}") from None
