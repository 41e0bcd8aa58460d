"""A folder's `index.html`: its reports in order, job by job, with each job's first cause on top."""

import dataclasses
import os
import re
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from urllib.parse import quote

from fxdebug.files import put
from fxdebug.render import wording
from fxdebug.safety.interrupts import suppress
from fxdebug.schema import codec
from fxdebug.schema.data import Run
from fxdebug.schema.wording import is_a_victim, rank_list
from fxdebug.text import clip, visible

NAME = "index"

_DATA = re.compile(r'<script type="application/json" id="fxdebug-index">(.*?)</script>', re.S)
_MAX_BYTES = 64 << 20
_MAX_LINKS = 16
_ROUNDS = 3


@dataclass(frozen=True)
class Listed:
    """One report. The page holds these as data too, so that no report is read twice."""

    file: str
    modified: float
    headline: str = ""  # empty for a file that is no report of a failure
    cause: str = ""
    advice: str = ""
    place: str = ""
    time: str = ""
    launched: str = ""
    step: int | None = None
    rank: int | None = None
    is_a_victim: bool = False


@dataclass(frozen=True)
class _Listing:
    reports: tuple[Listed, ...]


def update(folder: Path) -> None:
    """Write the page, once there are two reports. A page of that name which isn't ours is left alone."""
    page = folder / f"{NAME}.html"
    for _ in range(_ROUNDS):  # another rank may have saved one meanwhile, and its page been replaced by this
        files = _files(folder)
        if len(files) < 2 or (known := _known(page)) is None:
            return
        listed = [known.get(file) or _read(folder, *file) for file in files]
        if sum(bool(one.headline) for one in listed) > 1:
            put(page, _page(folder, listed))
        if _files(folder) == files:
            return


def _files(folder: Path) -> list[tuple[str, float]]:
    """The JSON files that have a viewer beside them, each with the time of its last change."""
    names, found = set(os.listdir(folder)), []
    for name in sorted(names):
        if name.endswith(".json") and f"{name.removesuffix('.json')}.html" in names:
            with suppress(OSError):
                found.append((name, os.path.getmtime(folder / name)))
    return found


def _known(page: Path) -> dict[tuple[str, float], Listed] | None:
    """What the page lists already. None if it is someone else's."""
    if not os.path.lexists(page):
        return {}
    with suppress(codec.ReportError):
        if found := _DATA.search(codec.read_bytes(page, _MAX_BYTES).decode(errors="replace")):
            listing = codec.decode(_Listing, codec.parse(found[1].encode()))
            return {(one.file, one.modified): one for one in listing.reports}
    return None


def _read(folder: Path, file: str, modified: float) -> Listed:
    with suppress(codec.ReportError):
        return _summed_up(codec.read(folder / file), Listed(file, modified))
    return Listed(file, modified)


def _summed_up(run: Run, bare: Listed) -> Listed:
    if run.failure is None:
        return bare
    red = wording.red_node(run)
    lines = wording.lines_to_show(run, red.stack if red else ())
    advice = dict(reversed(wording.advice(run)))
    return dataclasses.replace(
        bare,
        headline=wording.headline(run),
        cause=clip(advice.get("cause") or wording.error_line(run.failure).partition("\n")[0], 400),
        advice=clip((advice.get("try") or advice.get("hint", "")).partition("\n")[0], 400),
        place=wording.short_place(lines[0]) if lines else "",
        time=run.time,
        launched=run.launched,
        step=run.training_step,
        rank=run.rank,
        is_a_victim=is_a_victim(run),
    )


def _jobs(listed: list[Listed]) -> list[list[Listed]]:
    """The reports of each job. A process that began after all of a job's reports is of a later one."""
    jobs: list[list[Listed]] = []
    last = ""
    for one in sorted(listed, key=lambda one: (one.launched, one.time)):
        if not jobs or one.launched > last:
            jobs.append([])
        jobs[-1].append(one)
        last = max(last, one.time)
    return jobs


def _incidents(job: list[Listed]) -> list[list[Listed]]:
    """The job's reports in order, with those together that several ranks have in common. A cause leads its victims."""
    alike: dict[object, list[Listed]] = {}
    for one in sorted(job, key=lambda one: (one.time, one.file)):
        key = one.file if one.rank is None else (one.headline, one.place, one.step, one.is_a_victim)
        alike.setdefault(key, []).append(one)
    incidents = list(alike.values())
    first = next((incident for incident in incidents if not incident[0].is_a_victim), incidents[0])
    return sorted(incidents, key=lambda incident: incident is not first)


def _page(folder: Path, listed: list[Listed]) -> str:
    jobs = _jobs([one for one in listed if one.headline])
    template = resources.files("fxdebug.render").joinpath("assets/index.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        title=_text(folder.absolute().name),
        jobs="\n".join(map(_section, reversed(jobs))),
        data=codec.encode(_Listing(tuple(listed))).replace("<", "\\u003c"),
    )


def _section(job: list[Listed]) -> str:
    incidents = _incidents(job)
    began = f"The job of {_moment(job[0].launched)}" if job[0].launched else "Earlier reports"
    items = [_item(one, is_first=one is incidents[0] and len(incidents) > 1) for one in incidents]
    return f"<h2>{_text(began)}</h2>\n<ol>\n{''.join(items)}</ol>"


def _item(incident: list[Listed], *, is_first: bool) -> str:
    by_rank = sorted(incident, key=lambda one: one.rank or 0)
    one = by_rank[0]
    ranks = [other.rank for other in by_rank if other.rank is not None]
    facts = [rank_list(ranks) if ranks else "", f"training step {one.step:,}" if one.step else "", one.place]
    role = "victim" if one.is_a_victim else "first" if is_first else ""
    tag = {"victim": "follows from another rank", "first": "first cause"}.get(role)
    links = [_link(other, ".html", f"rank {other.rank}") for other in by_rank[1:_MAX_LINKS]]
    lines = [
        f"<span class='tag'>{tag}</span>" if tag else "",
        f"<h3>{_link(one, '.html', one.headline)}</h3>",
        f"<p class='facts'>{_text(wording.joined(*facts, _moment(one.time)))}</p>",
        f"<p>{_text(one.cause)}</p>",
        f"<p class='advice'>{_text(one.advice)}</p>" if one.advice else "",
        f"<p class='facts'>{' · '.join([_link(one, '.svg', 'picture'), *links])}</p>",
    ]
    return f"<li class='{role}'>{''.join(lines)}</li>\n"


def _link(one: Listed, suffix: str, text: str) -> str:
    target = quote(one.file.removesuffix(".json") + suffix, safe="", errors="surrogateescape")
    return f'<a href="{target}">{_text(text)}</a>'


def _moment(time: str) -> str:
    return f"{time[:19].replace('T', ' ')} UTC" if time else ""


def _text(text: str) -> str:
    return escape(visible(text))
