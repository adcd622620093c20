"""The default policy on real failures, against the best fixed interval in hindsight.

The folder holds a log for each trace, in any form that `keepstep simulate` reads. The published
figures are of three, made from public data as docs/reference/benchmarks.md describes:

  infinitehbd.csv       https://github.com/stepfun-ai/InfiniteHBD-Trace
  gcp_preemptible.csv   https://github.com/kadupitiya/goog-preemption-data
  bamboo_p3.csv         https://github.com/uclasystem/bamboo (traces/p3-trace.csv)
"""

import argparse
import math
import os
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from keepstep import Adaptive, Every, KeepstepError, Optimal, Overhead
from keepstep.planning.failure_log.reading import read_trace
from keepstep.planning.plan import Costs
from keepstep.planning.simulate import Comparison

SETTINGS = (Costs(2, 30, 0, 120), Costs(2, 300, 0, 600), Costs(2, 1, 60, 120))
LONG_MEAN, LONG_WORST, SHORT_WORST = 1.03, 1.10, 1.20
SHORT_JOB = 5
"""In MTBFs of training."""

_DEFAULT = "Adaptive()"


@dataclass(frozen=True)
class Told:
    """The default until the first failure, and from then on the best interval in hindsight.

    It shows how much of the default's waste comes from its budget, and not from its estimate.
    """

    steps: int

    def interval(self, conditions):
        return self.steps if conditions.failures else Adaptive().interval(conditions)


def ratios(uptimes, costs, mtbfs, everything):
    mtbf = statistics.fmean(uptimes)
    replicas = math.ceil(6000 / len(uptimes)) if mtbfs == math.inf else 1000
    comparison = Comparison(uptimes, costs, mtbfs * mtbf, replicas)
    policies = {_DEFAULT: Adaptive()}
    if everything:
        policies |= {
            "Adaptive(overhead=10)": Adaptive(overhead=10),
            "Adaptive(prior_mtbf=None)": Adaptive(prior_mtbf=None),
            "told at the first failure": Told(comparison.best),
            "Optimal, told the MTBF": Optimal(mtbf=mtbf),
            "Overhead(percent=3)": Overhead(percent=3),
            "Every(steps=500)": Every(steps=500),
        }
    return {name: comparison.result(name, p).ratio or math.inf for name, p in policies.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = os.environ.get("KEEPSTEP_TRACES")
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="or $KEEPSTEP_TRACES")
    parser.add_argument("--all", action="store_true", help="other policies too; slower")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.[ct]sv")) if args.folder else []
    if not paths:
        parser.error(f"give a folder that holds .csv or .tsv logs.\n\n{__doc__}")
    print(f"{'trace':<20}{'save, write, recovery':<23}{'whole log':>10}{f'{SHORT_JOB} MTBFs':>10}")
    long, short = [], []
    for path in paths:
        uptimes = read_trace(str(path)).uptimes
        for costs in SETTINGS:
            long.append(ratios(uptimes, costs, math.inf, args.all))
            short.append(ratios(uptimes, costs, SHORT_JOB, args.all))
            setting = f"{costs.save_cost}, {costs.write_time}, {costs.recovery_time} s"
            figures = f"{long[-1][_DEFAULT]:10.3f}{short[-1][_DEFAULT]:10.3f}"
            print(f"{path.stem:<20}{setting:<23}{figures}", flush=True)
    print(f"\n{'mean / worst':<28}{'whole log':>16}{f'{SHORT_JOB} MTBFs':>16}")
    for name in long[0]:
        both = (summary(cases, name) for cases in (long, short))
        print(f"{name:<28}" + "".join(f"{mean:8.3f} /{worst:6.3f}" for mean, worst in both))
    print(f"{'target':<28}{LONG_MEAN:8.3f} /{LONG_WORST:6.3f}{'/':>10}{SHORT_WORST:6.3f}")
    (mean, worst), (_, short_worst) = summary(long, _DEFAULT), summary(short, _DEFAULT)
    sys.exit(mean > LONG_MEAN or worst > LONG_WORST or short_worst > SHORT_WORST)


def summary(cases, name):
    return statistics.fmean(case[name] for case in cases), max(case[name] for case in cases)


if __name__ == "__main__":
    try:
        main()
    except KeepstepError as error:
        sys.exit(str(error))
