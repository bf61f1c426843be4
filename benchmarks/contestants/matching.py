"""Record matchers. A problem has ``tables`` and ``known`` matches, and an outcome has ``found``."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.contestants import Fit, Problem
from metriclearn import RecordMatcher


def ours(n_rounds: int = 0, n_questions: int = 50) -> Fit:
    """Fit, and then ask ``truth`` and fit again in each round."""

    def fit(problem: Problem) -> dict[str, Any]:
        matcher, pairs = RecordMatcher(verbose=False), problem["known"]
        same, found = np.ones(len(pairs), bool), []
        for n_left in range(n_rounds, -1, -1):
            found.append(matcher.fit(*problem["tables"], pairs=pairs, same=same).matches_)
            if n_left:
                asked, truth = matcher.suggest_pairs(n_questions), set(map(tuple, problem["truth"]))
                pairs, same = np.r_[pairs, asked], np.r_[same, [tuple(p) in truth for p in asked]]
        return {"first": found[0], "found": found[-1]}

    return fit


def tf_idf() -> Fit:
    """Score pairs by the cosine of character n-grams. Two tables keep the mutual favourites."""

    def fit(problem: Problem) -> dict[str, Any]:
        texts = [t.astype("string").fillna("").agg(" ".join, axis=1) for t in problem["tables"]]
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
        vectors = vectorizer.fit_transform(pd.concat(texts)).astype(np.float32)
        cosines = (vectors[: len(texts[0])] @ vectors[-len(texts[-1]) :].T).toarray()
        if len(texts) == 1:
            left, right = np.nonzero(np.triu(cosines > 0.2, 1))
        else:
            best = cosines.argmax(axis=1)
            left = np.flatnonzero(cosines.argmax(axis=0)[best] == np.arange(len(best)))
            right = best[left]
        columns = {"left": left, "right": right, "probability": cosines[left, right]}
        return {"found": pd.DataFrame(columns)}

    return fit


def _standardised(tables: list[pd.DataFrame], kinds: dict[str, str]) -> list[pd.DataFrame]:
    """Lower the case and drop punctuation, and split long texts into words and codes."""
    frames = [pd.DataFrame({"unique_id": np.arange(len(table))}) for table in tables]
    for name, kind in kinds.items():
        for frame, table in zip(frames, tables, strict=True):
            if kind == "amount":
                frame[name] = pd.to_numeric(table[name], errors="coerce").to_numpy()
                continue
            text = (
                table[name].astype("string").str.lower().str.replace(r"\.0$|[-./']", "", regex=True)
            )
            words = text.fillna("").str.findall(r"\w+").to_numpy()
            if kind == "words":
                frame[name] = [sorted(set(each)) or None for each in words]
                codes = ({w for w in each if len(w) > 3 and not w.isalpha()} for each in words)
                frame[f"{name}_codes"] = [sorted(each) or None for each in codes]
            else:
                frame[name] = [" ".join(each) or None for each in words]
        if kind == "words":
            counts = pd.concat(frame[name] for frame in frames).explode().value_counts().to_dict()
            for frame in frames:
                rarest = (
                    sorted((w for w in e or () if counts[w] > 1), key=counts.get)
                    for e in frame[name]
                )
                frame[f"{name}_rare"] = [each[:4] or None for each in rarest]
    return frames


def _comparisons(name: str, kind: str) -> list[Any]:
    import splink.comparison_level_library as levels
    import splink.comparison_library as library

    def graded(between: list[Any]) -> Any:
        return library.CustomComparison(
            [levels.NullLevel(name), *between, levels.ElseLevel()], name
        )

    if kind == "words":
        shared = f"len(list_intersect({name}_l, {name}_r)) / least(len({name}_l), len({name}_r))"
        overlaps = [levels.CustomLevel(f"{shared} >= {share}") for share in (1, 0.8, 0.6, 0.4, 0.2)]
        return [graded(overlaps), library.ArrayIntersectAtSizes(f"{name}_codes", [1])]
    if kind == "amount":
        return [graded([levels.PercentageDifferenceLevel(name, gap) for gap in (0.01, 0.1, 0.3)])]
    if kind == "name":
        return [library.NameComparison(name)]
    if kind == "code":
        return [library.DamerauLevenshteinAtThresholds(name, [1, 2])]
    return [library.ExactMatch(name).configure(term_frequency_adjustments=True)]


def splink(kinds: dict[str, str], blocks: list[str], n_matches: int) -> Fit:
    """Take m from the known matches, u from random pairs, and the prior from ``n_matches``."""
    from splink import DuckDBAPI, Linker, SettingsCreator, block_on

    def fit(problem: Problem) -> dict[str, Any]:
        frames, database = _standardised(problem["tables"], kinds), DuckDBAPI()
        names = ["a", "b"][: len(frames)]
        n_pairs = len(frames[0]) * len(frames[-1]) / (3 - len(frames))
        settings = SettingsCreator(
            link_type="link_only" if len(frames) == 2 else "dedupe_only",
            comparisons=[each for named in kinds.items() for each in _comparisons(*named)],
            blocking_rules_to_generate_predictions=[
                block_on(*rule.split(), arrays_to_explode=[rule] if "_rare" in rule else None)
                for rule in blocks
            ],
            probability_two_random_records_match=n_matches / n_pairs,
            retain_matching_columns=False,
        )
        inputs = [
            database.register(f, dataset_display_name=n) for f, n in zip(frames, names, strict=True)
        ]
        linker = Linker(inputs, settings)
        linker.training.estimate_u_using_random_sampling(max_pairs=2e6, seed=0)
        labels = pd.DataFrame(problem["known"], columns=["unique_id_l", "unique_id_r"])
        labels = labels.assign(source_dataset_l=names[0], source_dataset_r=names[-1])
        linker.training.estimate_m_from_pairwise_labels(
            linker.table_management.register_labels_table(database.register(labels))
        )
        found = linker.inference.predict(threshold_match_probability=0.001).as_pandas_dataframe()
        found = found[["unique_id_l", "unique_id_r", "match_probability"]]
        found = found.set_axis(["left", "right", "probability"], axis=1)
        if len(frames) == 2:
            found = found.sort_values("probability", ascending=False, kind="stable")
            found = found.drop_duplicates("left").drop_duplicates("right")
        return {"found": found}

    return fit
