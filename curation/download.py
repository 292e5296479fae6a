"""`download`: fetch what later stages need, so that compute nodes need no network."""

from collections.abc import Sequence

from ..core.errors import UsageError
from ..core.layout import Layout, PathLike
from ..data.readers.hub import load_splits, split_reference
from ..data.readers.locations import is_hub_reference
from ..data.readers.published import PUBLICATIONS, download_publication
from ..evaluation.benchmarks import Benchmark
from ..models.catalog import resolve_model
from ..models.hub import model_folder
from .sources.decontamination import benchmark_items, check_readable, items_file, others_of_the_five
from .sources.naming import publication_named


def download(
    *,
    models: Sequence[str] = (),
    data: Sequence[str] = (),
    benchmarks: Sequence[str] = (),
    workspace: PathLike | None = None,
) -> dict[str, str]:
    """Return where each thing now is. With nothing named, fetch the three published sources.

    A published source brings the five benchmarks with it, since it is checked against them.
    """
    data = data if models or data or benchmarks else list(PUBLICATIONS)
    for text in data:
        if not publication_named(text) and not is_hub_reference(text):
            raise UsageError(f"{text} is nothing to download. Give one of {', '.join(PUBLICATIONS)}, or a hub id.")
    wanted = [Benchmark.named(text) for text in benchmarks if text != "all"]
    if "all" in benchmarks or any(map(publication_named, data)):
        wanted += map(Benchmark.named, others_of_the_five(wanted))
    for benchmark in wanted:
        check_readable(benchmark)

    places = {}
    for spec in [resolve_model(model, Layout.at(workspace)) for model in models]:
        places[spec.name] = str(model_folder((spec.base or spec).location))
    for text in data:
        if name := publication_named(text):
            places[name] = str(download_publication(name))
        else:
            hub_id, config, _ = split_reference(text)
            places[text] = f"{sum(map(len, load_splits(hub_id, config).values())):,} rows in the datasets cache"
    for benchmark in wanted:
        places[benchmark.name] = f"{len(benchmark_items(benchmark)):,} items, indexed in {items_file(benchmark).parent}"
    return places
