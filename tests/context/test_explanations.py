import re

import numpy as np
import pytest

from surgseg.context import TASKS
from surgseg.context.explanations import NO_EVIDENCE_REASON, Fact, FactTable, describe_feature, fit_support, list_facts
from surgseg.context.rules import RULE_TABLES


@pytest.mark.parametrize("task", TASKS)
def test_facts_and_rule_conditions_have_descriptions(task):
    samples = [
        (fact.feature, min(fact.high, fact.low + 1) if fact.low > -np.inf else fact.high)
        for fact in list_facts(TASKS[task])
    ]
    for transition in RULE_TABLES[task].transitions:
        samples += [(condition.feature, condition.threshold) for condition in transition.conditions]
    for feature, value in samples:
        assert re.fullmatch(r"[a-z0-9' ]+", describe_feature(feature, value)), feature


def test_explanation_states_only_true_supporting_facts_of_same_hand():
    facts = [
        Fact("rightgrasper-needle.carried_in_half_a_second", low=0.3, implies_contact=True),
        Fact("rightgrasper.opening", low=18),
        Fact("leftgrasper.opening", low=18),
    ]
    names = [fact.feature for fact in facts]
    table, holding, free = FactTable.from_facts(facts, names), [0.9, 0, 30], [np.nan, 25, 0]
    is_true = table.evaluate(np.repeat([free, holding], 50, axis=0))
    support = fit_support(TASKS["suturing"], "right_hold", facts, is_true, np.repeat([0, 2], 50))

    def explain(class_index, values):
        true_support = support[class_index] * table.evaluate(np.array(values))
        return table.explain(true_support, dict(zip(names, values, strict=True)), names)

    assert explain(1, holding) == "the needle moves with the right grasper"
    assert explain(0, free) == "the right grasper's jaws are 25 px open"
    assert explain(1, free) == NO_EVIDENCE_REASON
