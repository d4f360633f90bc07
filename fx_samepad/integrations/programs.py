from .export.driver import transform_program as _transform


def transform_program(program, options):  # type: ignore
    return _transform(program, options)[:2]
