"""`shardplan plan --from`."""

from pathlib import Path

from shardplan.api.importing import their_job
from shardplan.api.planning import make_plan
from shardplan.cli.console import out
from shardplan.cli.plan import print_notes, progress, source_of
from shardplan.config import LoadedConfig
from shardplan.errors import NoPlanFitsError
from shardplan.plan import Plan
from shardplan.report.imported import caveats, suggestion
from shardplan.report.summary import plan_summary


def price_their_settings(
    file: Path, config: Path | None, overrides: list[str], output: Path | None
) -> None:
    job = their_job(file, config, overrides)
    print_notes(job.as_set)

    def planned(loaded: LoadedConfig) -> Plan | NoPlanFitsError:
        try:
            with progress(quiet=loaded is job.left_open) as report:
                plan = make_plan(loaded, source_of(loaded, config, output), report)
        except NoPlanFitsError as error:
            return error
        job.check_model(plan)
        return plan

    theirs, best = planned(job.as_set), planned(job.left_open)
    if isinstance(theirs, Plan):
        out.print(plan_summary(theirs), "")
    out.print(caveats(job.assumed, job.not_modelled))
    if isinstance(best, Plan):
        out.print(suggestion(theirs if isinstance(theirs, Plan) else None, best))
    if not isinstance(theirs, Plan):
        raise NoPlanFitsError(f"The settings in {file} do not fit. {theirs}")
    if output:
        theirs.save(output)
        out.print(f"Wrote {output}, with the settings as they are in {file}", soft_wrap=True)
