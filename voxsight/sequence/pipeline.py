"""What a sequence run does differently from a scalar one."""

from functools import cached_property

import numpy as np
import pandas as pd
from torch import nn

from voxsight.data.splits import GROUP
from voxsight.data.tables import read_table
from voxsight.scalar.dataset import Cases
from voxsight.scalar.layout import find_layout, named_columns
from voxsight.scalar.networks import Ensemble
from voxsight.scalar.pipeline import ScalarPipeline
from voxsight.scalar.plan import Layout
from voxsight.scalar.planner import plan_scalar
from voxsight.sequence.batches import SequenceBatcher, gaps_of
from voxsight.sequence.config import SequenceModelBase, SequenceNetworkType
from voxsight.sequence.dataset import VisitReader
from voxsight.sequence.networks import SequenceNetwork, sequence_inputs
from voxsight.sequence.plan import SequencePlan
from voxsight.sequence.steps import ModelTrainingStepsForSequenceModel
from voxsight.training.planning import Planner



class SequencePipeline(ScalarPipeline):
    config: SequenceModelBase
    plan_type = SequencePlan
    steps_type = ModelTrainingStepsForSequenceModel
    batcher_type = SequenceBatcher

    def read_table(self) -> pd.DataFrame:
        required = [*named_columns(self.config), *filter(None, [self.config.sequence_column])]
        return read_table(self.table_path, required, optional=[GROUP])

    @cached_property
    def layout(self) -> Layout:
        return find_layout(self.config, self.table, self.warnings, position_column=self.config.sequence_column)

    @cached_property
    def cases(self) -> Cases:
        return VisitReader(self.config, self.layout, self.table, self.table_path, self.warnings).read()

    def make_plan(self, planner: Planner) -> SequencePlan:
        data = self.training_data()
        planner.choose("sequence_column", self.config.sequence_column, "")
        planner.choose("sequence_target_positions", None, "one label for the whole sequence, predicted at its end")
        planner.choose("min_sequence_position_value", None, "no visit is left out")
        planner.choose("max_sequence_position_value", None, "no visit is left out")
        gaps = gaps_of(self.cases)[self.cases.visits(data.indices)]
        planner.record("usual_gap", float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0, "the training median")
        planner.choose("sequence_network", SequenceNetworkType.Both, "running statistics for levels, a GRU for order")
        longest = np.percentile(np.diff(self.cases.starts)[data.indices], 95)
        plan_scalar(self.config, planner, data, visits=float(longest))
        return planner.finish(SequencePlan)

    def create_network(self) -> nn.Module:
        plan = self.config.plan
        return Ensemble(
            [SequenceNetwork(plan, plan.sequence_network) for _ in range(plan.ensemble_size)], sequence_inputs
        )
