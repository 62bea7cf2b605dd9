from tests.support.stock import Stock, assert_matches


class Chroma(Stock):
    def pipeline(self):
        """With a mask that masks: diffusers 0.43 makes it of floats, which attention only adds."""
        pipeline = super().pipeline()
        pipeline.transformer.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"attention_mask": named["attention_mask"] > 0}),
            with_kwargs=True,
        )
        return pipeline

    def compare_calls(self, calls, stock_calls):
        """The stock pipeline makes a call for each of our rows, with text padded to 512."""
        assert len(calls) == self.rig.settings.sample.steps
        rows = [(call, row) for call in calls for row in (0, 1)]
        for (ours, row), stock in zip(rows, stock_calls, strict=True):
            assert ours.keys() == stock.keys()
            for name in ("hidden_states", "timestep", "prediction"):
                assert_matches(ours[name][row], stock[name][0], name)
            assert_matches(ours["img_ids"], stock["img_ids"], "img_ids")
            text = ours["encoder_hidden_states"][row, ours["attention_mask"][row]]
            wanted = stock["encoder_hidden_states"][0, stock["attention_mask"][0, :512]]
            assert_matches(text, wanted, "text")


STOCK = Chroma
