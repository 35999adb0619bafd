"""Public data sets, downloaded on first use."""

import fnmatch
import sys
import tarfile
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file
from ns4ar_tf.data.readers.paths import PARTITIONS, read_directory
from ns4ar_tf.data.readers.rows import read_rows
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.progress import logger

GITHUB = "https://raw.githubusercontent.com"
LIGHTGCN = f"{GITHUB}/kuandeng/LightGCN/b067ec05f16a24e0e1efe63cd82385f0c469af20/Data"


@dataclass(frozen=True)
class PublishedDataset:
    url: str  # of the directory that holds the files
    files: tuple[str, ...]
    counts: dict[str, int]  # distinct clicks by partition
    md5: str | None = None  # of the only file
    members: str | None = None  # the logs inside that file, if it is an archive


PUBLISHED_DATASETS = {
    "zhihu": PublishedDataset(
        f"{GITHUB}/zyang-16/RecNS/4845d02d1d7ce04633df2e189523393a92819382/pinsage/data/zhihu",
        ("train.txt", "valid.txt", "test.txt"),
        {"valid": 327_675, "test": 326_042},
    ),
    "alibaba": PublishedDataset(
        f"{GITHUB}/huangtinglin/MixGCF/e659f4a3c0b20a9fb1b45fcc62cf7984db9961ba/data/ali",
        ("train.txt", "valid.txt", "test.txt"),
        {"valid": 81_788, "test": 90_771},
    ),
    "gowalla": PublishedDataset(
        f"{LIGHTGCN}/gowalla",
        ("train.txt", "test.txt"),
        {"train": 810_128, "test": 217_242},
    ),
    "yelp2018": PublishedDataset(
        f"{LIGHTGCN}/yelp2018",
        ("train.txt", "test.txt"),
        {"train": 1_237_259, "test": 324_147},
    ),
    "amazon-tools": PublishedDataset(
        f"{GITHUB}/Riwei-HEU/AHNS/735b0a75ccedbac6b0578fcc5830bebd3a7e88ac/data/tool",
        ("train.txt", "test.txt"),
        {"train": 107_772, "test": 26_704},
    ),
    "kuairand": PublishedDataset(
        "https://zenodo.org/records/10439422/files",
        ("KuaiRand-Pure.tar.gz",),
        {},
        md5="0820331067a3784d9691136f772b35a7",
        members="*data/log_standard_*_pure.csv",
    ),
}


def read_published(directory: Path, context: ReadContext) -> list[Dataset]:
    """Reads the data set that `directory` is named after, downloading it if that is empty."""
    published = PUBLISHED_DATASETS[directory.name]
    if not any(directory.glob("[!.]*")):
        _download_dataset(published, directory)
    chunks = _read_files(published, directory, context)
    if difference := _compare_counts(published, chunks):
        logger.warning("%s is not the published %s: %s.", directory, directory.name, difference)
    return chunks


def _read_files(
    published: PublishedDataset, directory: Path, context: ReadContext
) -> list[Dataset]:
    path = directory / published.files[0]
    if not (published.members and path.exists()):
        return read_directory(directory, list(directory.iterdir()), context)
    tables = []
    try:
        with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as temporary:
            for member in archive:
                is_log = fnmatch.fnmatch(member.name, published.members)
                if is_log and (content := archive.extractfile(member)):
                    unpacked = Path(temporary, Path(member.name).name)
                    unpacked.write_bytes(content.read())
                    table = read_file(unpacked, context)
                    tables.append(replace(table, source=f"{path}:{member.name}", path=path))
            return read_rows(tables, context)
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to download it again.") from None


def _compare_counts(published: PublishedDataset, chunks: list[Dataset]) -> str | None:
    for name, count in published.counts.items():
        matching = [chunk for chunk in chunks if np.any(chunk.table.partitions == PARTITIONS[name])]
        actual = sum(chunk.make_matrix().nnz for chunk in matching)
        if actual != count:
            return f"it has {actual:,} {name} clicks, not {count:,}"
    return None


def _download_dataset(published: PublishedDataset, directory: Path) -> None:
    """The directory appears whole and checked, or not at all."""
    urls = ", ".join(f"{published.url}/{name}" for name in published.files)
    manual_steps = f"Download {urls} into the directory {directory.absolute()}."
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=directory.parent) as temporary:
            staging = Path(temporary, directory.name)
            staging.mkdir()
            if problem := _fetch_files(published, staging):
                raise InputError(f"Could not download {directory.name}: {problem}. {manual_steps}")
            staging.rename(directory)
    except OSError as error:
        if not (directory / published.files[0]).exists():  # else another process was faster
            raise InputError(
                f"Could not save {directory.name} in {directory} ({error.strerror}). "
                f"Set NS4AR_DATA_DIR to a directory you can write to. Or: {manual_steps}"
            ) from None


def _fetch_files(published: PublishedDataset, staging: Path) -> str | None:
    """Downloads and checks the files. Returns what went wrong, if anything did."""
    import pooch
    from requests import HTTPError, RequestException  # type: ignore[import-untyped,unused-ignore]

    for name in published.files:
        logger.info("Downloading %s/%s", published.url, name)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
        try:
            downloader(f"{published.url}/{name}", str(staging / name), None)
        except HTTPError as error:
            return f"the server refused ({error})"
        except RequestException:
            return "the connection failed"
        if published.md5 and pooch.file_hash(str(staging / name), "md5") != published.md5:
            return f"the MD5 hash of {name} is not {published.md5}"
    try:
        return _compare_counts(
            published, _read_files(published, staging, ReadContext(ReadSettings()))
        )
    except InputError:
        return "the server sent something else than the data"
