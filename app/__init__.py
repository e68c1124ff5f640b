"""The desktop app. It is installed as `edgespec_app`, so its modules import each other relatively."""
