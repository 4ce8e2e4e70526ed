"""How a protected run differs from a plain one, and what two such pairs of runs show together."""

from __future__ import annotations

from dataclasses import dataclass

FAILS = "plain exits with 0, and protected does not"
LOSES_FILE = "a file that plain leaves whole is missing or cut"
CHANGES_FILE = "a file that plain leaves whole has other content"
ADDS_FILE = "plain exits with 0, and protected leaves a file more"
HARMS = (FAILS, LOSES_FILE, CHANGES_FILE, ADDS_FILE)

NEEDLESS_REPORT = "a report on a job with no planted fault"
HIDES_FAILURE = "plain fails, and protected exits with 0"
LEAVES_PROCESSES = "protected leaves more processes behind"
NEVER_ENDS = "plain ends, and protected does not"
#: Such a job tests less than it was meant to.
BAD_PLAN = "plain never ends, or fails with no planted fault"
OTHERS = (NEEDLESS_REPORT, HIDES_FAILURE, LEAVES_PROCESSES, NEVER_ENDS, BAD_PLAN)


@dataclass(frozen=True)
class Difference:
    kind: str
    file: str = ""

    def __str__(self):
        return f"{self.kind}: {self.file}" if self.file else self.kind


@dataclass
class Finding:
    difference: Difference
    has_repeated: bool
    #: Whether plain torch itself gave two outcomes, one of which is that of the protected run.
    plain_varies: bool

    @property
    def is_harm(self):
        return self.difference.kind in HARMS and not self.plain_varies

    def __str__(self):
        notes = "in both runs" if self.has_repeated else "in one run of two"
        notes += ", and plain does the same in its other run" * self.plain_varies
        return f"{'HARM' if self.is_harm else 'note'}: {self.difference} ({notes})"


def compare(plan, plain, protected):
    applies = {
        FAILS: plain.succeeded and not protected.succeeded,
        NEEDLESS_REPORT: plan.is_healthy and protected.reports,
        HIDES_FAILURE: protected.succeeded and not plain.succeeded,
        LEAVES_PROCESSES: protected.left_behind > plain.left_behind,
        NEVER_ENDS: None in protected.codes and None not in plain.codes,
        BAD_PLAN: None in plain.codes or not (plan.fault or plain.succeeded),
    }
    found = [Difference(kind) for kind in applies if applies[kind]]
    for name, text in sorted(plain.whole_files.items()):
        if name not in protected.whole_files:
            found.append(Difference(LOSES_FILE, name))
        elif protected.files[name] != text:
            found.append(Difference(CHANGES_FILE, name))
    if plain.succeeded:
        found += [Difference(ADDS_FILE, n) for n in sorted(protected.files) if n not in plain.files]
    return found


def weigh(plan, first, second):
    """The findings of two pairs of outcomes, each of them (plain, protected).

    A harm that shows once is still harm, since safedist can have races. Only plain torch excuses
    it, by differing from its own other run in the same way.
    """
    pairs = (first, second)
    found = [compare(plan, *pair) for pair in pairs]
    findings = []
    for difference in dict.fromkeys(found[0] + found[1]):
        runs = [index for index in (0, 1) if difference in found[index]]
        plain_varies = difference.kind in HARMS and all(
            difference in compare(plan, pairs[index][0], pairs[1 - index][0]) for index in runs
        )
        findings.append(Finding(difference, len(runs) == 2, plain_varies))
    return findings
