"""These loops hash, search and compare the text of records.

A text is a run of UTF-16 code units with all spaces and punctuation removed. ``words`` holds the
position at which each word starts, and ``cells`` the word at which each cell starts.
"""

import numpy as np

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._typing import Array

# The bit-parallel edit distance holds a pattern in one machine word.
LONGEST_PATTERN = 63
# A row's rarest words are also hashed two at a time.
N_PAIRED_WORDS = 8


@inlined
def _mix(state: int, value: int) -> int:
    mixed = (state ^ value) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 29)


@kernel
def hash_words(chars: Array, words: Array, n_buckets: int) -> Array:
    """Return each word's bucket. ``n_buckets`` is a power of two."""
    buckets = np.empty(len(words) - 1, np.int32)
    for word in range(len(buckets)):
        state = 1
        for position in range(words[word], words[word + 1]):
            state = _mix(state, chars[position])
        buckets[word] = (state >> 16) & (n_buckets - 1)
    return buckets


@inlined
def _add(bucket: int, seen: Array, tokens: Array, n_tokens: int) -> int:
    tokens[n_tokens] = bucket
    is_new = 1 - seen[bucket]
    seen[bucket] = 1
    return n_tokens + is_new


@kernel
def make_bags(
    chars: Array,
    words: Array,
    cells: Array,
    buckets: Array,
    chosen: Array,
    sizes: Array,
    counts: Array,
    seen: Array,
) -> tuple[Array, Array]:
    """Return the distinct tokens of each row of cells in ``chosen``, as CSR starts and indices.

    Tokens are words and the n-grams of the given ``sizes``. Unless ``counts`` is empty, they are
    also the pairs among the rarest words that occur twice. ``seen`` is all zeros, before and after.
    """
    mask, room = len(seen) - 1, 1 + len(chosen) * N_PAIRED_WORDS**2 * (len(counts) > 0) // 2
    for cell in chosen.ravel():
        length = words[cells[cell + 1]] - words[cells[cell]]
        room += length * len(sizes) + cells[cell + 1] - cells[cell]
    starts, tokens, end = np.zeros(len(chosen) + 1, np.int64), np.empty(room, np.int32), 0
    rarest = np.empty(N_PAIRED_WORDS + 1, np.int64)
    for row in range(len(chosen)):
        for cell in chosen[row]:
            for word in range(cells[cell], cells[cell + 1]):
                end = _add(buckets[word], seen, tokens, end)
        n_rarest = 0
        for bucket in tokens[starts[row] : end if len(counts) else 0]:
            if counts[bucket] > 1:
                place = n_rarest
                while place and counts[rarest[place - 1]] > counts[bucket]:
                    rarest[place] = rarest[place - 1]
                    place -= 1
                rarest[place] = bucket
                n_rarest = min(n_rarest + 1, N_PAIRED_WORDS)
        for i in range(n_rarest):
            for j in range(i):
                state = _mix(_mix(2, min(rarest[i], rarest[j])), max(rarest[i], rarest[j]))
                end = _add((state >> 16) & mask, seen, tokens, end)
        for cell in chosen[row]:
            first, last = words[cells[cell]], words[cells[cell + 1]]
            for size in sizes:
                # The cell is padded with one zero at each end.
                for start in range(first - 1, last + 2 - size):
                    state = 3
                    for position in range(start, start + size):
                        state = _mix(state, chars[position] if first <= position < last else 0)
                    end = _add((state >> 16) & mask, seen, tokens, end)
        starts[row + 1] = end
        for position in range(starts[row], end):
            seen[tokens[position]] = 0
    return starts, tokens[:end].copy()


@kernel
def shared_weights(
    starts: Array,
    tokens: Array,
    other_starts: Array,
    other_tokens: Array,
    rows: Array,
    other_rows: Array,
    weights: Array,
    seen: Array,
) -> Array:
    """Sum the weights of the tokens that each pair of bags shares. Sorted ``rows`` are quickest."""
    shared = np.zeros(len(rows), np.float32)
    for pair in range(len(rows)):
        row, other = rows[pair], other_rows[pair]
        if pair == 0 or rows[pair - 1] != row:
            for position in range(starts[row], starts[row + 1]):
                seen[tokens[position]] = 1
        total = 0.0
        for position in range(other_starts[other], other_starts[other + 1]):
            if seen[other_tokens[position]]:
                total += weights[other_tokens[position]]
        shared[pair] = total
        if pair == len(rows) - 1 or rows[pair + 1] != row:
            for position in range(starts[row], starts[row + 1]):
                seen[tokens[position]] = 0
    return shared


@kernel
def search_postings(
    starts: Array,
    keys: Array,
    posting_starts: Array,
    postings: Array,
    norms: Array,
    budget: int,
    n_found: int,
) -> Array:
    """Return the rows that share the most weight with each bag of keys, padded with -1.

    A query reads the postings of its rarest keys first, and at most ``budget`` of them in all.
    """
    found = np.full((len(starts) - 1, n_found), -1, np.int32)
    totals, touched = np.zeros(len(norms), np.float32), np.empty(budget + 1, np.int32)
    best = np.empty(n_found, np.float32)
    for query in range(len(found)):
        own = keys[starts[query] : starts[query + 1]]
        lengths = np.empty(len(own), np.int64)
        for i in range(len(own)):
            lengths[i] = posting_starts[own[i] + 1] - posting_starts[own[i]]
        n_touched, left = 0, budget
        for i in np.argsort(lengths):
            if lengths[i] > left and n_touched >= n_found:
                break
            weight, first = np.log(1 + len(norms) / (1 + lengths[i])) ** 2, posting_starts[own[i]]
            for row in postings[first : first + min(lengths[i], left)]:
                touched[n_touched] = row
                n_touched += totals[row] == 0
                totals[row] += weight
            left -= min(lengths[i], left)
        best[:] = 0
        for row in touched[:n_touched]:
            score, totals[row] = totals[row] / norms[row], 0
            place = n_found - 1
            if score > best[place]:
                while place and best[place - 1] < score:
                    best[place], found[query, place] = best[place - 1], found[query, place - 1]
                    place -= 1
                best[place], found[query, place] = score, row
    return found


@inlined
def _edits(pattern: Array, text: Array, is_anywhere: bool, masks: Array) -> int:
    """Count the edits from a pattern to the text, or to any part of it (Myers, 1999)."""
    for position in range(len(pattern)):
        masks[pattern[position]] |= 1 << position
    plus, minus, top = -1, 0, len(pattern) - 1
    edits = fewest = len(pattern)
    for position in range(len(text)):
        equal = masks[text[position]]
        down = equal | minus
        across = (((equal & plus) + plus) ^ plus) | equal
        more, less = minus | ~(across | plus), plus & across
        edits += ((more >> top) & 1) - ((less >> top) & 1)
        fewest = min(fewest, edits)
        more = (more << 1) | (0 if is_anywhere else 1)
        plus, minus = (less << 1) | ~(down | more), more & down
    for position in range(len(pattern)):
        masks[pattern[position]] = 0
    return fewest if is_anywhere else edits


@kernel
def edit_similarities(chars: Array, spans: Array, other_chars: Array, other_spans: Array) -> Array:
    """Return 1 - edits / length for the beginnings of each two spans, or NaN if one is empty."""
    similarities, masks = np.full(len(spans), np.nan, np.float32), np.zeros(2**16, np.int64)
    for pair in range(len(spans)):
        one = chars[spans[pair, 0] : spans[pair, 1]][:LONGEST_PATTERN]
        other = other_chars[other_spans[pair, 0] : other_spans[pair, 1]][:LONGEST_PATTERN]
        if len(one) and len(other):
            similarities[pair] = 1 - _edits(one, other, False, masks) / max(len(one), len(other))
    return similarities


@kernel
def find_words(
    chars: Array,
    words: Array,
    sought: Array,
    ends: Array,
    other_chars: Array,
    other_breaks: Array,
    other_spans: Array,
) -> Array:
    """Say from 0 to 1 how well each sought word occurs in its pair's span of the other text.

    The words of pair p end at ``ends[p]``. A word scores 1 if it lies between two breaks, 0.9
    anywhere else, 0.75 if the other text abbreviates it, and otherwise less for each edit.
    """
    scores, masks = np.zeros(len(sought), np.float32), np.zeros(2**16, np.int64)
    openings = np.empty(1 + (other_spans[:, 1] - other_spans[:, 0]).max(), np.int64)
    for pair in range(len(ends)):
        first, last = other_spans[pair]
        n_openings = 0
        for position in range(first, last):
            openings[n_openings] = position
            n_openings += other_breaks[position]
        for item in range(ends[pair - 1] if pair else 0, ends[pair]):
            word = chars[words[sought[item]] : words[sought[item] + 1]]
            score = 0.0
            for start in openings[:n_openings]:
                if other_chars[start] != word[0]:
                    continue
                n, most = 1, min(len(word), last - start)
                while n < most and other_chars[start + n] == word[n]:
                    n += 1
                if n == len(word) and other_breaks[start + n]:
                    score = 1.0
                    break
                if n >= 3 and (n == len(word) or other_breaks[start + n]):
                    score = 0.75
            if score < 1 and len(word) >= 4:
                pattern = word[:LONGEST_PATTERN]
                edits = _edits(pattern, other_chars[first:last], True, masks)
                score = max(score, 0.9 * (1 - 2 * edits / len(pattern)))
            scores[item] = score
    return scores
