from collections import Counter

import pytest

from impasto.models.specs import family_specs, variants_of

CLAIMS = {
    "pipelines": lambda spec: spec.pipelines,
    "catalog names": lambda spec: [model.name for model in spec.models],
    "hub ids": lambda spec: [model.hub_id for model in spec.models],
}


@pytest.mark.parametrize("kind", CLAIMS)
def test_no_two_families_claim_the_same_model(kind):
    counts = Counter(
        claim
        for family in family_specs()
        for claim in {each for spec in variants_of(family) for each in CLAIMS[kind](spec)}
    )
    assert [claim for claim, count in counts.items() if count > 1] == []
