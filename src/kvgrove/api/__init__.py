"""The public interface. Import its names from `kvgrove`."""
