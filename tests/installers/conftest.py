from tests.support.package_site import bundle, site  # noqa: F401
