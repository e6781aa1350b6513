//! Arguments that Python may give in one of several forms.

/// Converts a Python object to the first of these variants that it fits. Each has one field.
///
/// Enums use this in place of `#[derive(FromPyObject)]`, which writes an error message for every
/// variant that does not fit. That is slow, and it discards a Ctrl-C that is pending meanwhile.
macro_rules! extract_variants {
    ($name:ident: $first:ident $(, $other:ident)+) => {
        impl<'py> FromPyObject<'_, 'py> for $name<'py> {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                object.extract().map(Self::$first)
                    $(.or_else(|_| object.extract().map(Self::$other)))+
            }
        }
    };
}

pub(crate) use extract_variants;
