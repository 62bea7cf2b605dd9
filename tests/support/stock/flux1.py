from tests.support.stock import Stock


class Flux1(Stock):
    variants = ("kontext",)

    def request(self, prompt, source):
        request = super().request(prompt, source) | {"max_sequence_length": 256}
        # Kontext's pipeline would scale both pictures to a megapixel.
        edit = source and {"max_area": source.width * source.height, "_auto_resize": False}
        return request | (edit | {"image": source} if edit else {})


STOCK = Flux1
