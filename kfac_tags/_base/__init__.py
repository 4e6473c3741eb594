"""What every other folder uses: JAX versions, errors, paths, trees and devices."""
