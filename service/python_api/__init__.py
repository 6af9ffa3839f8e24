"""The classes that `import hsgdet` exports."""
