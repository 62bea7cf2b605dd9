from tests.support.stock.qwen_image import PromptByPrompt, opening_length


class Krea2Stock(PromptByPrompt):
    def pipeline(self):
        pipeline = super().pipeline()
        # It is a list in the index, and so was passed over like a component.
        layers = "text_encoder_select_layers"
        vars(pipeline)[layers] = self.rig.model.index[layers]
        tokenizer = pipeline.tokenizer
        pipeline.prompt_template_encode_start_idx = opening_length(
            tokenizer, pipeline.prompt_template_encode_prefix
        )
        closing = tokenizer(pipeline.prompt_template_encode_suffix).input_ids
        pipeline.prompt_template_encode_num_suffix_tokens = len(closing)
        return pipeline

    def request(self, prompt, source):
        request = super().request(prompt, source)
        return request | {"guidance_scale": request["guidance_scale"] - 1}


STOCK = Krea2Stock
