"""Points Ray's own GCP provider at the stand-in, in any Python that has this directory on its path.

Nothing of Ray is changed. Only the addresses that Google's client is built with are.
"""

import os
import sys
from importlib.machinery import PathFinder

sys.path.append(os.environ["STAND_IN_PACKAGES"])


class Redirect:
    """It waits for the import, which would slow every process of Ray's."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "googleapiclient.discovery":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_redirect(module):
            load(module)
            build = module.build

            def redirected(service, version, discoveryServiceUrl=None, **options):
                path = "compute/v1/" if service == "compute" else ""
                address = {"api_endpoint": f"{os.environ['STAND_IN_URL']}/{service}/{path}"}
                # The client has the alpha API's document only under its longer name.
                version = {"v2alpha": "v2alpha1"}.get(version, version)
                return build(service, version, client_options=address, **options)

            module.build = redirected

        spec.loader.exec_module = load_and_redirect
        return spec


sys.meta_path.insert(0, Redirect)
