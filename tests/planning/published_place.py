"""`python -m tests.planning.published_place` prints where `plan` ranks V3's published layout."""

from dsv3 import Config, Layout
from dsv3.planning import search
from dsv3.planning.dry_run import Job
from dsv3.planning.gpus import GPUS

if __name__ == "__main__":
    config, gpu = Config.load("deepseek-v3"), GPUS["h800"]
    layout = Layout(pp=16, ep=64, zero=1, recompute="full").resolve(2048, config)
    published, finder = Job(config, layout, 15360, 1, 4096), search.Search(config, gpu)

    def seconds(job, bubble=True):
        stages = Layout(pp=job.layout.pp, schedule=job.layout.schedule)
        return finder._profile(job).step_seconds(job, finder.stages(stages), bubble).total()

    layouts = search.layouts(config, 2048, 4096, gpu, {})
    candidates = [job for x in layouts for job in search.jobs(published, x, None)]
    own = seconds(published)
    faster = [j for j in candidates if seconds(j, bubble=False) < own and seconds(j) < own]
    print(f"{own:.1f} s a step: place {len(faster) + 1} of {len(candidates)}, fitting or not")
