"""An audit as one HTML file, in the report's style."""

from importlib import resources

import jinja2

from ampsuite import __version__
from ampsuite.diagnose.audit import wording
from ampsuite.diagnose.audit.charts import charts
from ampsuite.diagnose.audit.results import AuditReport

_SHEETS = ("results/site/assets/base.css", "diagnose/audit/page.css")


def as_html(report: AuditReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ampsuite.diagnose.audit", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    package = resources.files("ampsuite")
    return environment.get_template("page.html").render(
        report=report,
        say=wording,
        charts=charts,
        style="".join(package.joinpath(each).read_text(encoding="utf-8") for each in _SHEETS),
        version=__version__,
    )
